"""Looking at runs as they are now, waiting for them, and steering them."""
