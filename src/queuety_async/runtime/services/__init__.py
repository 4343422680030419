"""Work beside the handlers: retention, webhooks, telemetry and logs."""
