"""The methods of `Queuety`, as functions of its engine, and the models they return."""
