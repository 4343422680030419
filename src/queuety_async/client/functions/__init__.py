"""Tasks and workflow functions, and the handle of a run."""
