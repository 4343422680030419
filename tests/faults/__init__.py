"""Proof under faults: generated workflows, a seeded simulation, and real processes that are killed."""
