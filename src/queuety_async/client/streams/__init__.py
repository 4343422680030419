"""Following what handlers emit, live."""
