"""What the pinned pickles hold. To pin a release, run `python -m tests.pickles.cases <file>`."""

import functools
import sys

import lightning
import torch
from torch import nn
from torch.distributions import ExpTransform, constraints

import functional_reparam as fr


class Gain(nn.Module):
    """A parametrize-style module with two inputs."""

    def forward(self, direction, gain):
        return direction * gain

    def right_inverse(self, weight):
        return weight / 2, torch.full_like(weight[:, :1], 2.0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(5, 4), nn.GRU(4, 4, batch_first=True)
        self.a, self.b, self.c, self.d = (nn.Linear(4, 4) for _ in range(4))
        self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, 5, bias=False)
        self.head.weight, self.again = self.embed.weight, self.a

    def forward(self, tokens):
        x = self.gru(self.embed(tokens))[0][:, -1]
        return self.head(self.again(self.norm(self.d(self.c(self.b(self.a(x)).tanh())))))


class Task(lightning.LightningModule):
    def __init__(self, transforms, net):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net


def built_ins():
    return [
        fr.BoundedSingularValues(0.5, 2.0),
        fr.DeterminantOne(),
        fr.DoRA(2, 3),
        fr.Dropout(0.5),
        fr.FixedRank(2),
        fr.IA3("in"),
        fr.Invertible(),
        fr.LoRA(2, name="task", layout=fr.Layout(1, 0)),
        fr.LowRank(2),
        fr.Mask(real=True),
        fr.Orthogonal("cayley"),
        fr.PositiveDefinite(),
        fr.PositiveSemidefinite(2),
        fr.Quantize(4, affine=True, per=2),
        fr.Skew(),
        fr.SpectralNorm(iterations=2),
        fr.Sphere(radius=2.0),
        fr.Symmetric(),
        fr.Triangular(upper=True),
        fr.WeightNorm(None),
        fr.prune.TopK(0.5),
        fr.prune.NofM(2, 4),
        fr.prune.Block((2, 2)),
        fr.prune.Channel("in"),
        fr.Field((2,), "state"),
        fr.Context("weight", (2, 2)),
        fr.as_transform(torch.tanh, name="squash"),
        fr.as_transform(ExpTransform().inv),
    ]


def steps(call, tokens):
    """The outputs of two calls, the second of which sees the state that the first has left."""
    torch.manual_seed(1)
    with torch.no_grad():
        return [call(tokens), call(tokens)]


def main(path):
    torch.manual_seed(0)
    model, tokens = Net(), torch.randint(5, (6, 3))
    transforms = {
        "head.weight": (fr.Mask(), fr.WeightNorm()),
        "gru.weight_hh_l0": (fr.Orthogonal(), fr.Dropout(0.25)),
        "a.weight": (fr.SpectralNorm(), fr.LoRA(2)),
        "b.weight": fr.DoRA(2),
        "b.bias": torch.tanh,
        "c.weight": Gain(),
        "d.bias": fr.as_transform(nn.PReLU(), name="act"),
        "norm.weight": constraints.positive,
    }
    params, buffers = fr.init(model, transforms)
    params = fr.apply(lambda tensor: tensor + 0.2 * torch.randn_like(tensor), params)
    buffers["embed.weight_mask"] = torch.rand(5, 4) < 0.7
    originals = params, buffers
    call = fr.reparametrize(model, originals, transforms, training=False)
    net = fr.as_module(model, fr.clone(originals), transforms)
    task, trainer = Task(transforms, net), lightning.Trainer(logger=False)
    trainer.strategy.connect(task)
    trainer.save_checkpoint(f"{path}.ckpt")
    stored = {
        "built_ins": built_ins(),
        "function": functools.partial(fr.init, requires_grad=False),
        "summary": fr.summary(model, originals, transforms),
        "callable": call,
        "net": net,
        "optimizer": torch.optim.SGD(net.parameters(), 0.1),
    }
    torch.save(stored, f"{path}.pt")
    torch.save(built_ins()[:21], f"{path}.transforms.pt")
    expected = {"tokens": tokens, "callable": steps(call, tokens), "net": steps(net, tokens)}
    torch.save(expected, f"{path}.expected.pt")


if __name__ == "__main__":
    from tests.pickles import cases  # So that the pickles name this module, and not __main__.

    cases.main(sys.argv[1])
