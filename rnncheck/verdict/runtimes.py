"""The Python that selects a row of a runtime."""

_ONE_THREAD = ("options = onnxruntime.SessionOptions()", "options.intra_op_num_threads = 1")
_SESSION = 'session = onnxruntime.InferenceSession("{}", options, ["CPUExecutionProvider"])'

RUNTIME_SETTINGS = {
    ("onnxruntime", "ieee"): (*_ONE_THREAD, _SESSION.format("model.onnx") + "  # in fp32"),
    ("onnxruntime", "int8"): (
        "from onnxruntime.quantization import quant_pre_process, quantize_dynamic",
        'quant_pre_process("model.onnx", "folded.onnx", skip_symbolic_shape=True)',
        'kinds = ["LSTM", "MatMul"]  # MatMul takes a cell that has no node, and other layers too',
        'quantize_dynamic("folded.onnx", "int8.onnx", kinds, extra_options={"EnableSubgraph": True})',
        *_ONE_THREAD,
        _SESSION.format("int8.onnx"),
    ),
    ("torch-cpu", "int8"): (
        "kinds = {torch.nn.GRU, torch.nn.LSTM}",
        "model = torch.ao.quantization.quantize_dynamic(model, kinds, torch.qint8)",
    ),
}
"""By backend and mode, the lines that select a row which no module of torch's does."""
