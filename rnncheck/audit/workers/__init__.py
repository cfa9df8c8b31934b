"""Other processes that take work off the audit, and keep out of the way of its timed calls."""
