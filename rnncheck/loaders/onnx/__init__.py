"""ONNX files. Only `network` may be imported without the `onnx` extra."""
