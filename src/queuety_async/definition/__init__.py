"""What a workflow is: handlers, step models and the builder. No I/O and no runs."""
