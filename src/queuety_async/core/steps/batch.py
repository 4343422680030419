"""The step that waits for the jobs of a batch."""
