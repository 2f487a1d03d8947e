r"""What one of two ranks holds under each layout, as a share of the plain model's weights.

PYTHONPATH=. torchrun --nproc-per-node 2 --master-addr 127.0.0.1 \
    tests/measure/benchmarks/sharded_memory.py
"""

import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.stateful.models import Blocks
from tests.stateful.ranks import build, held, spread


class NewStorages(TorchDispatchMode):
    """Watches the memory that operators allocate, including what FSDP later frees by resizing."""

    def __init__(self, old):
        super().__init__()
        self.old = {(t.to_local() if isinstance(t, DTensor) else t).untyped_storage() for t in old}
        self.new = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not isinstance(tensor, DTensor):
                self.new.add(tensor.untyped_storage())
        return result

    def alive(self):
        return sum(storage.nbytes() for storage in self.new if storage not in self.old)


def measure(kind, layout, **options):
    torch.manual_seed(0)
    model = Blocks(256, 8)
    plain = held(model.parameters())
    net, _ = build(kind, model, **options)
    parallel = spread(net, layout)
    at_rest = [held(net.parameters()), held(net.buffers())]
    with NewStorages([*net.parameters(), *net.buffers()]) as storages:
        output = parallel(torch.randn(1, 256))
    sizes = [*at_rest, storages.alive()]
    output.sum().backward()
    return " | ".join(f"{size / plain:.2f}" for size in sizes)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(minutes=2))
    lines = ["| transform | layout | parameters | buffers | more, after forward |"]
    for kind, options in [("mask", {}), ("lora", {"frozen_as_parameters": False}), ("lora", {})]:
        for layout in ("ddp", "whole", "blocks"):
            title = ", ".join([kind, *options])
            lines.append(f"| {title} | {layout} | {measure(kind, layout, **options)} |")
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()
