"""The methods of `Queuety`, one module for each area. They check arguments and hand over to the engine."""
