"""`tl.dot` itself, to hold the model to."""

import torch
import triton
import triton.language as tl


@triton.jit
def _dot(A, B, C, D, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    batch, m, n, k = tl.program_id(0), tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    a = tl.load(A + batch * M * K + m[:, None] * K + k[None, :])
    b = tl.load(B + batch * K * N + k[:, None] * N + n[None, :])
    at = batch * M * N + m[:, None] * N + n[None, :]
    tl.store(D + at, tl.dot(a, b, tl.load(C + at), input_precision="tf32"))


def device_dot(a, b, c, dtype):
    a, b, c = a.cuda().to(dtype), b.cuda().to(dtype), c.cuda()
    d = torch.full_like(c, float("nan"))
    _dot[(len(a),)](a, b, c, d, a.shape[1], b.shape[2], a.shape[2])
    return d.cpu()
