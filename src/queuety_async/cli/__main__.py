"""`python -m queuety_async.cli`."""

from queuety_async.cli import main

main(prog_name="queuety")
