"""Which stored work this process takes up, and the tasks that carry it out."""
