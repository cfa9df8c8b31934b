"""What a report means: rules that find it, and the formatter that words it. Nothing here imports torch."""
