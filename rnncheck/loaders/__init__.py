"""Reads users' checkpoints, inputs and recordings. Nothing in a file is ever run."""
