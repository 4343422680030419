"""Running one call of a handler, and all that the handler can do meanwhile."""
