"""Cron expressions, time zones and the ticks of a schedule."""
