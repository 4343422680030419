"""What is stored, as types, and the transaction through which it changes."""
