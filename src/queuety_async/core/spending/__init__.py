"""Who may spend what: the budgets of runs and trees, and the limits that runs share."""
