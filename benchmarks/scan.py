"""The `scan` row beside torch's scan in a plain script, and with a GPU beside cuDNN and the kernels.

python benchmarks/scan.py [--batch 64 --steps 1024 --hidden 256] [--cells gru,lstm] [--compile]

Every contender gets the same weights, inputs and resets, in fp32. Times are medians of warm calls, which
take turns.
"""

import argparse
import statistics
import time
from functools import partial

import torch
from torch._higher_order_ops.scan import scan
from torch.nn.functional import linear

from rnncheck.backends.protocol import Request
from rnncheck.backends.runner import Cotangent, Runner
from rnncheck.backends.scan import quiet_scan
from rnncheck.backends.user import find_backend
from rnncheck.cells.gated import network_of
from rnncheck.cells.inputs import LayerInputs
from rnncheck.formats.modes import EXECUTIONS, IEEE


def plain_gru(x, resets, w_ih, w_hh, b_ih, b_hh):
    def step(h, now):
        gates, reset = now
        h = torch.where(reset, 0.0, h)
        (x_r, x_z, x_n), (h_r, h_z, h_n) = gates.chunk(3, -1), linear(h, w_hh, b_hh).chunk(3, -1)
        new = torch.tanh(x_n + torch.sigmoid(x_r + h_r) * h_n)
        h = new + torch.sigmoid(x_z + h_z) * (h - new)
        return h, h.clone()

    start = x.new_zeros(x.shape[1], w_hh.shape[1], requires_grad=torch.is_grad_enabled())
    return scan(step, start, (linear(x, w_ih, b_ih), resets))[1]


def plain_lstm(x, resets, w_ih, w_hh, b_ih, b_hh):
    def step(state, now):
        gates, reset = now
        h, c = (torch.where(reset, 0.0, part) for part in state)
        i, f, g, o = (gates + linear(h, w_hh, b_hh)).chunk(4, -1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        return (h, c), h.clone()

    start = [x.new_zeros(x.shape[1], w_hh.shape[1], requires_grad=torch.is_grad_enabled()) for _ in "hc"]
    return scan(step, tuple(start), (linear(x, w_ih, b_ih), resets))[1]


def contenders(cell, options, device):
    """By name, a function that runs forward, or with True forward and backward, and returns the outputs."""
    module = getattr(torch.nn, cell.upper())(32, options.hidden).to(device)
    network, size = network_of(module), (options.batch, options.steps)
    feed = LayerInputs({"x": torch.randn(*size, 32)}, network.initial_state(size[0]), torch.rand(size) < 0.01)
    direction = torch.randn(*size, options.hidden, device=device)
    x = feed.x.to(device).transpose(0, 1).contiguous().requires_grad_()
    resets, weights = (
        feed.resets.to(device).T.contiguous()[..., None],
        [p.clone() for p in module.parameters()],
    )

    def script(train):
        with torch.set_grad_enabled(train), quiet_scan():
            y = {"gru": plain_gru, "lstm": plain_lstm}[cell](x, resets, *weights).transpose(0, 1)
            if train:
                torch.autograd.grad(y, [x, *weights], direction)
        return y

    def row(runner, train):
        return runner.run(Cotangent(direction) if train else None).y

    found = {"plain script": script}
    rows = [("scan", "eager"), *[("scan", "compile")] * options.compile]
    for backend, execution in rows + [("cudnn", "eager"), ("triton", "eager")] * (device.type == "cuda"):
        request = Request(IEEE, IEEE, device, network, options.batch, True, EXECUTIONS[execution])
        runner = Runner(find_backend(backend)(request), request, network, feed)
        found[f"{backend} {execution}"] = partial(row, runner)
    return found


def milliseconds(call):
    began = time.perf_counter()
    float(call().sum().detach())  # Waits for the GPU.
    return (time.perf_counter() - began) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"batch": 64, "steps": 1024, "hidden": 256, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--cells", default="gru,lstm")
    parser.add_argument("--compile", action="store_true", help="also under torch.compile")
    options, device = parser.parse_args(), torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    print(
        f"torch {torch.__version__} on {torch.cuda.get_device_name() if device.type == 'cuda' else 'a CPU'}"
    )
    for cell in options.cells.split(","):
        found = contenders(cell, options, device)
        calls = {(name, train): partial(run, train) for name, run in found.items() for train in (False, True)}
        first = {key: milliseconds(call) for key, call in calls.items()}
        for run in found.values():
            torch.testing.assert_close(run(False), found["plain script"](False))
        rounds = [{key: milliseconds(call) for key, call in calls.items()} for _ in range(options.repeats)]
        for name in found:
            forward, train = (statistics.median(each[name, t] for each in rounds) for t in (False, True))
            start = (first[name, False] + first[name, True]) / 1e3
            times = f"forward {forward:8.1f} ms  train {train:8.1f} ms  first calls {start:5.1f} s"
            print(f"{cell:5}{name:14} {times}", flush=True)


if __name__ == "__main__":
    main()
