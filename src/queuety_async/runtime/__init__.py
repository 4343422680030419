"""What happens in this process: calling handlers, finding work, and waking whoever waits."""
