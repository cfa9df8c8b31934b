"""Number formats and precision modes, and how a GPU rounds in them."""
