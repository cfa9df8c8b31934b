"""What a report means, in sentences. Nothing here imports torch."""
