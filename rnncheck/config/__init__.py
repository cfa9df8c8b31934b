"""What to audit and what to demand of it. Nothing here imports torch."""
