"""Adapters for other libraries. Each is imported on its own, and needs only its library."""
