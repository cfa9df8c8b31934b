"""ONNX files. Only `session` and `network` may be imported without the `onnx` extra."""
