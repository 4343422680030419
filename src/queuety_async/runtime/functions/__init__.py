"""Running the bodies of workflow functions, each on an event loop of its own."""
