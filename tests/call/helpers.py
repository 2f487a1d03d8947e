"""Modules that several tests of a call use, and interrupting one."""

import itertools
import sys

import torch
from torch import nn
from torch.nn import functional

from tests.oracle import Pruned


def interrupted(call, at):
    """Raise KeyboardInterrupt before the `at`-th line that `call` runs. False if it ran fewer."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == at:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    try:
        sys.settrace(trace)
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(previous)
    return next(lines) > at


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.listed = nn.ParameterList([torch.randn(3, 3), torch.randn(3)])
        self.keyed = nn.ParameterDict({"scale": torch.randn(3, 3)})
        self.again = self.listed[0]

    def forward(self, x):
        return x @ self.listed[0] @ self.keyed["scale"] @ self.again + self.listed[1]


def shared():
    layer = nn.Linear(4, 4)
    model = nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(4, 4))
    model[3].weight = layer.weight
    return model


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def renormed():
    model = nn.Sequential(nn.Embedding(6, 4, max_norm=1.0), nn.Linear(4, 6, bias=False))
    model[1].weight = model[0].weight
    return model


WAYS_OUT = "return_updates=True.*eval"


class Custom(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("var", torch.ones(4))

    def forward(self, x):
        self.write(self, x.detach())
        return x


NORMS = {
    "batch": lambda: nn.BatchNorm1d(4),
    "cumulative": lambda: nn.BatchNorm1d(4, momentum=None),
    "instance": lambda: nn.InstanceNorm1d(4, track_running_stats=True),
}


STATEFUL = NORMS | {
    "functional": lambda: Custom(
        lambda m, x: functional.batch_norm(x, m.mean, m.var, training=True)
    ),
    "data": lambda: Custom(lambda m, x: m.mean.data.add_(x.mean())),
    "rebound": lambda: Custom(lambda m, x: setattr(m, "mean", m.mean + x.mean())),
}


def after_convolution(make):
    return Pruned(lambda: nn.Sequential(nn.Conv1d(2, 4, 1), make()))


def state_of(case):
    return dict(case.plain.named_buffers())
