"""How a run starts, moves from step to step and ends, and how its tasks do."""
