"""The folder that goes first on the script's PYTHONPATH. Python imports `sitecustomize` from it."""
