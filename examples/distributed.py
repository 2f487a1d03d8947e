"""Prune a network while it trains on several ranks, on CPUs or with one GPU a rank.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed.py --layout blocks
"""

import argparse
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from tqdm import trange

import functional_reparam as fr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layout", choices=["ddp", "fsdp", "blocks"], default="blocks")
parser.add_argument("--cpu", action="store_true", help="use CPUs even if there are GPUs")
parser.add_argument("--quick", action="store_true", help="a few seconds of training")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
if "LOCAL_RANK" not in os.environ:
    parser.error("start it with: torchrun --nproc-per-node 2 examples/distributed.py")

on_gpus = not args.cpu and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo", timeout=timedelta(minutes=2))
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(args.seed)  # Every rank starts from the same weights.
teacher = nn.Linear(16, 4).requires_grad_(False).to(device)
blocks = [nn.Sequential(nn.Linear(inputs, 128), nn.ReLU()) for inputs in (16, 128, 128)]
model = nn.Sequential(*blocks, nn.Linear(128, 4))
transforms = dict.fromkeys(fr.select(model, "*.0.weight"), fr.Mask())
net = fr.as_module(model, fr.init(model, transforms), transforms).to(device)
model = fr.skeleton(model)  # From here on, net has the only copy of the weights.

if args.layout == "ddp":
    parallel = DistributedDataParallel(net)
else:
    mesh = init_device_mesh(device.type, (ranks,))
    for block in net if args.layout == "blocks" else ():
        fully_shard(block, mesh=mesh)
    parallel = fully_shard(net, mesh=mesh)
optimizer = torch.optim.AdamW(net.parameters(), lr=3e-3)


def batch(size):
    x = torch.randn(size, 16, device=device)
    return x, teacher(x).argmax(-1)


torch.manual_seed(args.seed + 1 + rank)  # Each rank draws its own data.
steps = 40 if args.quick else 600
schedule = {steps // 4: 0.5, steps // 2: 0.8}
for step in trange(steps, disable=rank != 0):
    if step in schedule:  # On every rank: sharded weights are gathered.
        masks = fr.prune.masks(model, net.originals(), transforms, schedule[step], over="global")
        net.load_originals(masks)
    x, y = batch(64)
    optimizer.zero_grad()
    nn.functional.cross_entropy(parallel(x), y).backward()
    optimizer.step()

with torch.no_grad():
    x, y = batch(1000)
    accuracy = (parallel.eval()(x).argmax(-1) == y).float().mean()
dist.all_reduce(accuracy)
params, buffers = net.originals()
held = sum((p.to_local() if isinstance(p, DTensor) else p).numel() for p in params.values())
kept = torch.cat([mask.flatten() for mask in buffers.values()])
if rank == 0:
    print(f"{args.layout} on {ranks} ranks ({device.type})")
    print(f"accuracy: {accuracy.item() / ranks:.3f}")
    print(f"sparsity: {1 - kept.float().mean().item():.3f}")
    print(f"parameters on rank 0: {held} of {sum(p.numel() for p in params.values())}")
dist.barrier()
dist.destroy_process_group()
# Skip Python's shutdown. A thread of gloo that frees a tensor during it aborts the process.
sys.stdout.flush()
os._exit(0)
