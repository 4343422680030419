"""Helpers for testing workflows."""
