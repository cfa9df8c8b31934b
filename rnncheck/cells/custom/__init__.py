"""A user's own step function as a cell."""
