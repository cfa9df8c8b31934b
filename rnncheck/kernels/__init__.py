"""Fused GRU and LSTM kernels in Triton. `layer.run_layer` is the way in."""
