"""Encryption at the edge of the store. Everything above it sees plain values."""
