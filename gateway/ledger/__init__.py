"""Usage, budgets and shared rates, and where they are kept."""
