"""Reports: their schema, the gate, and one file per output format. Nothing here imports torch."""
