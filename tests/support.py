"""Small audits, and an oracle that is made of torch's own float64 modules."""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import torch

import rnncheck
from rnncheck.backends.protocol import Request
from rnncheck.backends.runner import Cotangent, Result, Runner
from rnncheck.backends.user import find_backend
from rnncheck.cells.gated import CELLS, network_of
from rnncheck.cells.inputs import LayerInputs, Stored, from_torch, to_torch
from rnncheck.cells.network import draw_network
from rnncheck.cells.protocol import Sizes
from rnncheck.formats.modes import EXECUTIONS, MODES

CPU = torch.device("cpu")
ROOT = Path(__file__).parents[1]
SMALL = {"batch": 4, "steps": 48, "hidden": 16, "input_size": 8, "draws": 1, "reset_prob": 0.05}


def audit(**options):
    """A quick audit on the CPU, with no long episode. An option that is None is left out."""
    options = {
        **SMALL,
        "cells": "lstm",
        "modes": "ieee",
        "device": "cpu",
        "no_timing": True,
        "long_episode": False,
        **options,
    }
    return rnncheck.compare(**{name: value for name, value in options.items() if value is not None})


def own_audit(**options):
    """`audit`, with no synthetic size set."""
    return audit(**{**dict.fromkeys(SMALL), "cells": None, **options})


def by(report, *fields):
    return {
        tuple(getattr(r, f) for f in fields) if fields[1:] else getattr(r, fields[0]): r for r in report.rows
    }


def python(*arguments, cwd=None, **variables):
    environment = {**os.environ, **variables}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd, timeout=300)


def case(
    cell,
    *,
    batch=3,
    steps=9,
    hidden=5,
    layers=1,
    bidirectional=False,
    bias=True,
    resets=0.3,
    stored=False,
    seed=0,
    **options,
):
    """A random network, feed and cotangent."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        module = {"gru": torch.nn.GRU, "lstm": torch.nn.LSTM, "rnn": torch.nn.RNN}[cell]
        network = network_of(module(4, hidden, layers, bias=bias, bidirectional=bidirectional, **options))
        count, sizes = len(network.layers), [part.size for part in network.recurrence.state]
        feed = LayerInputs(
            {"x": torch.randn(batch, steps, 4)},
            tuple(torch.randn(count, batch, size) for size in sizes),
            torch.rand(batch, steps) < resets if resets else None,
            Stored.of_every_step(tuple(torch.randn(batch, steps, count, n) for n in sizes))
            if stored
            else None,
        )
        return network, feed, Cotangent(torch.randn(batch, steps, network.output_size))


def drawn_module(cell, input_size, hidden, regime):
    return draw_network(CELLS[cell], Sizes(input_size, hidden), 1, regime, 0, 0).placed(CPU).module


def oracle(network, feed, cotangent):
    """Each episode on its own through torch's float64 module."""
    rnn, feed = network.placed(CPU, torch.float64).module, network.place(feed, CPU, torch.float64)
    x = feed.x.requires_grad_()
    backwards = (torch.arange(len(network.layers)) % network.directions == 1)[:, None, None]
    rows, finals = [], []
    for b in range(feed.batch):
        marks = [] if feed.resets is None else feed.resets[b].nonzero()[:, 0].tolist()

        def entering(t, b=b, marks=marks):
            if t not in marks:
                return [part[:, b : b + 1] for part in feed.state]
            if feed.stored is None:
                return [torch.zeros_like(part[:, :1]) for part in feed.state]
            return [part[b, t][:, None] for part in feed.stored.of_all_steps()]

        episodes = []
        for start, stop in pairwise(sorted({0, *marks, feed.steps})):
            state = tuple(
                torch.where(backwards, late, early)
                for early, late in zip(entering(start), entering(stop), strict=True)
            )
            episodes.append(rnn(x[b : b + 1, start:stop], to_torch(state)))
        rows.append(torch.cat([y for y, _ in episodes], 1))
        ends = zip(from_torch(episodes[0][1]), from_torch(episodes[-1][1]), strict=True)
        finals.append([torch.where(backwards, first, last) for first, last in ends])
    y = torch.cat(rows)
    leaves = {**dict(rnn.named_parameters()), "x": x}
    grads = torch.autograd.grad(y, list(leaves.values()), cotangent.y.double())
    state = tuple(torch.cat(parts, 1).detach() for parts in zip(*finals, strict=True))
    return Result(y.detach(), state, dict(zip(leaves, grads, strict=True)))


def run(
    backend, network, feed, cotangent, device, mode="ieee", execution="eager", projection=None, **changes
):
    modes = MODES[mode], MODES[projection or mode]
    request = Request(*modes, device, network, feed.batch, feed.resets is not None, EXECUTIONS[execution])
    implement = find_backend(backend) if isinstance(backend, str) else backend
    return Runner(replace(implement(request), **changes), request, network, feed).run(cotangent)


def assert_matches(found, expected, tolerance):
    pairs = {"y": (found.y, expected.y), **{n: (found.grads[n], g) for n, g in expected.grads.items()}}
    pairs |= dict(zip("hc", zip(found.state, expected.state, strict=True), strict=False))
    for name, (value, truth) in pairs.items():
        error = (value.cpu().double() - truth).norm()
        assert error <= tolerance * truth.norm(), f"{name} is off by {error / truth.norm():.1e}"
