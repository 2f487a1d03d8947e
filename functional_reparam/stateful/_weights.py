"""One weight of a stateful module: where its originals sit, and how to derive it again."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor, nn

from .._base.autocast import without_autocast
from .._base.protocol import Tensors
from .._base.torch_private import BUFFERS, PARAMETERS, has_values, is_dtensor, unobserved
from .._weights.chain import Chain
from .._weights.factored import Deferred
from .._weights.foreign.adapt import ModuleTransform

Value: TypeAlias = Tensor | Deferred


class Weight:
    """A tensor that is derived, or tied, or both. It holds no tensors.

    Attributes:
        chain: Its transforms. A tie that has none has a chain without links.
        attributes: For each key of the chain, its attribute in the module that stores them all.
        state: The keys of its running state.
        factored: Whether the last link runs inside its linear layer.
        written: Whether the forward may write it in place.
        is_buffer: Whether the user's module has it as a buffer.
        varies: For eval and for training mode, whether deriving draws numbers or changes state.
    """

    def __init__(self, chain: Chain, factored: bool, written: bool, is_buffer: bool) -> None:
        self.chain, self.factored = chain, factored
        self.written, self.is_buffer = written, is_buffer
        self.attributes = {key: key.rpartition(".")[2] for key in chain.fields}
        self.state = [key for key, field in chain.fields.items() if field.role == "state"]
        self.varies = (False, False)

    def probe(self, tensors: Tensors) -> None:
        """Fill in `varies`. A compiled graph must know it before it derives anything."""
        if self.state or not all(link.transform.stackable for link in self.chain.links):
            own = {key: tensors[key] for key in self.attributes}
            self.varies = (self._varies(own, False), bool(self.state) or self._varies(own, True))

    def _varies(self, tensors: Tensors, training: bool) -> bool:
        device = tensors[self.chain.inputs[0]].device
        if not all(has_values(tensor) for tensor in tensors.values()):
            return training
        before = random_state(device)
        with torch.no_grad(), rewound(device, before):
            _, updates = self.derive(tensors, training)
            drew = not same_random_state(before, random_state(device))
        return drew or self.changes(tensors, updates)

    def changes(self, tensors: Tensors, updates: Tensors) -> bool:
        """Whether there is new state. A parametrize-style module returns all its buffers."""
        links = [link for link in self.chain.links if isinstance(link.transform, ModuleTransform)]
        unsure = {key for link in links for key in link.keys.values()}
        return any(k not in unsure or not torch.equal(v, tensors[k]) for k, v in updates.items())

    def derive(self, tensors: Tensors, training: bool) -> tuple[Value, Tensors]:
        """The weight and its next state. Nothing is stored."""
        chain, ctx = self.chain, self.chain.context(training)
        # Autograd may save the state, and the stored one is about to be overwritten.
        tensors = tensors | {key: tensors[key].clone() for key in self.state}
        stop = -1 if self.factored else None
        device = tensors[chain.inputs[0]].device.type
        x, updates = without_autocast(device, lambda: chain.derive(tensors, ctx, stop))
        if self.factored:
            return Deferred(chain, x, chain.links[-1].own(tensors), ctx), updates
        return x.clone() if self.written else x, updates


class Site:
    """One attribute of one module, through which a weight is read.

    The two modules are None where they are the reader itself, so that no cycle delays freeing it.

    Args:
        weight: What is read.
        store: The module that holds the originals.
        owner: The module whose mode counts.
    """

    def __init__(self, weight: Weight, store: nn.Module | None, owner: nn.Module | None) -> None:
        self.weight, self.store, self.owner = weight, store, owner

    def training(self, reader: nn.Module) -> bool:
        return (reader if self.owner is None else self.owner).training

    def varies(self, reader: nn.Module) -> bool:
        return self.weight.varies[1 if self.training(reader) else 0]

    def is_unique(self, reader: nn.Module) -> bool:
        """Whether deriving the weight a second time may not give what the first has become."""
        return self.weight.written or self.varies(reader)

    def stored(self, reader: nn.Module, key: str) -> Tensor | None:
        """The original under a key, as it is now: FSDP swaps it as it gathers and frees."""
        store = reader if self.store is None else self.store
        attribute = self.weight.attributes.get(key)
        parameters = getattr(store, PARAMETERS)
        holder = parameters if attribute in parameters else getattr(store, BUFFERS)
        tensor: Tensor | None = holder.get(attribute)
        return tensor

    def is_sharded(self, reader: nn.Module) -> bool:
        return any([is_dtensor(self.stored(reader, key)) for key in self.weight.attributes])  # noqa: C419

    def tensors(self, reader: nn.Module) -> Tensors:
        """All originals of the weight, whole."""
        tensors, name = {}, self.weight.chain.name
        for key in self.weight.attributes:
            tensor = self.stored(reader, key)
            if tensor is None:
                raise RuntimeError(f"{name!r} is derived from {key!r}, which has been removed.")
            if is_dtensor(tensor):
                raise RuntimeError(
                    f"{name!r} is read while {key!r} is sharded. Apply fully_shard to a module "
                    "that contains every layer that reads it, and call that module. Outside a "
                    "call, gather net.originals() with full_tensor() and use fr.derive."
                )
            tensors[key] = tensor
        return tensors

    def advance(self, reader: nn.Module) -> Value:
        """Derive the weight in its owner's mode, and store its next state."""
        tensors = self.tensors(reader)
        value, updates = self.weight.derive(tensors, self.training(reader))
        for key, new in updates.items():
            old = tensors[key]
            if (old.shape, old.dtype) == (new.shape, new.dtype):
                old.copy_(new.detach())
            else:
                store = reader if self.store is None else self.store
                getattr(store, BUFFERS)[self.weight.attributes[key]] = new.detach().clone()
        return value


@dataclass
class Draw:
    """What a weight was first derived from in a call, so that it can come out the same again.

    Attributes:
        state: Its running state before the call.
        random: The random generators' state before it was derived.
        versions: The in-place writes that its other originals had seen.
        is_used: Whether the weight has been derived from it, and its next state stored.
    """

    state: Tensors
    random: list[Tensor]
    versions: list[int]
    is_used: bool = False

    def use(self, site: Site, reader: nn.Module) -> Value:
        """Derive the weight, and store its next state if this is the first time."""
        if self.is_used:
            return self.repeat(site.weight, site.tensors(reader), site.training(reader))
        self.is_used = True
        return site.advance(reader)

    def repeat(self, weight: Weight, tensors: Tensors, training: bool) -> Value:
        """Derive the weight as it was derived the first time."""
        device = tensors[weight.chain.inputs[0]].device
        # A recomputation that has come to the place of the first draw must use the numbers up.
        at_first_draw = same_random_state(self.random, random_state(device))
        with contextlib.nullcontext() if at_first_draw else rewound(device, self.random):
            return weight.derive(tensors | self.state, training)[0]


def random_state(device: torch.device) -> list[Tensor]:
    """The state of the global generators that a transform on this device may draw from."""
    states = [torch.get_rng_state()]
    if device.type not in ("cpu", "meta"):
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


def same_random_state(one: list[Tensor], other: list[Tensor]) -> bool:
    with unobserved():
        return all(map(torch.equal, one, other))


@contextlib.contextmanager
def rewound(device: torch.device, states: list[Tensor]) -> Iterator[None]:
    """Run from an earlier random state, and leave the generators as they were."""

    def restore(states: list[Tensor]) -> None:
        torch.set_rng_state(states[0])
        if len(states) > 1:
            torch.get_device_module(device).set_rng_state(states[1], device)

    now = random_state(device)
    try:
        restore(states)
        yield
    finally:
        restore(now)
