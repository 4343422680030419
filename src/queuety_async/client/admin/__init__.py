"""What an operator looks after: queues, schedules, webhooks, activity and the database itself."""
