"""The former home of these names."""

from rnncheck.loaders.onnx.network import INSTALL, open_session

__all__ = ["INSTALL", "open_session"]
