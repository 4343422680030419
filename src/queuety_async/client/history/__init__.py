"""A run's past, read from its journal, and starting again from it."""
