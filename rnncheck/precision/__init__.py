"""Precision modes, the presets that name them, and torch's flags."""
