"""What a run waits for: signals, other runs and times. It says when a wait is over, not what comes of that."""
