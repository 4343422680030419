"""queuety-async beside its peers, on the same databases, fully synced. Run `python -m benchmarks --help`."""
