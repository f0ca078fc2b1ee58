"""Judges one operator in this process. A plain function stands for the engine's kernel."""

import torch
from torch import nn

from workbench.graph.flat import Flat
from workbench.graph.tracing.tap import Observation
from workbench.graph.tracing.trace import trace
from workbench.judging.operators.check import judge_operator
from workbench.judging.operators.experiments import is_open, run_experiments, settle


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def observed(function, kernel, *inputs):
    module = nn.Module()
    module.forward = function
    graph, _ = trace(Flat(module), inputs)
    return Observation(graph, inputs, _as_tuple(kernel(*inputs)))


def judged(function, kernel, *inputs):
    return judge_operator(observed(function, kernel, *inputs))


def settled(function, kernel, *inputs, narrow=None):
    """The judgement once the kernel has been experimented on, if that could add to it."""
    seen = observed(function, kernel, *inputs)
    judgement = judge_operator(seen, narrow)
    if not is_open(seen, judgement):
        return judgement
    # An experiment takes its operands in the operator's order, so `function` must do so too.
    outcomes = run_experiments({0: seen}, narrow, lambda graph, feeds: [_as_tuple(kernel(*feed)) for feed in feeds])
    return settle(judgement, outcomes[0])


def _as_tuple(outputs):
    return tuple(outputs) if isinstance(outputs, tuple) else (outputs,)
