"""Workflow functions. `model.functions` has their record."""
