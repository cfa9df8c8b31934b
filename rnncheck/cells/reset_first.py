from rnncheck.cells.gated import from_gru  # noqa: F401
