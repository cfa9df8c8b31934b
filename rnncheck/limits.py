"""The largest inputs that are accepted. docs/reference.md lists them."""

BATCH = 1 << 20
STEPS = 100_000_000
INPUT_SIZE = 1 << 16
HIDDEN = 1 << 14
HEADS = 1 << 10
LAYERS = 32
DRAWS = 100

FILE_BYTES = 4 << 30
"""Of a checkpoint or an inputs file, once unpacked."""
TEXT_BYTES = 64 << 20
"""Of a config or a report."""
