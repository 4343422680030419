"""The async client for code that blocks: `portal.py` gives it a thread, and `calls.py` waits for it."""
