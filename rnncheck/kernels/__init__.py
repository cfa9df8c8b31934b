"""Fused GRU and LSTM kernels in Triton. `layer.run_time_major` is the way in."""
