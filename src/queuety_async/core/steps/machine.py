"""One state of a state machine."""
