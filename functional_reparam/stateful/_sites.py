"""One weight of a stateful module: where its originals sit, and how to derive it again."""

import contextlib
from dataclasses import dataclass, field

from torch import Tensor, nn

from .._base.protocol import Memo, Tensors
from .._base.torch_private import BUFFERS, PARAMETERS, is_dtensor
from .._modules.unsupported import PART, swaps_tensors
from .._weights.chain import Chain
from .._weights.derive import Value, derive_weight
from .._weights.random import random_state, rewound, same_random_state


@dataclass(eq=False)
class Weight:
    """A tensor that is derived, or tied, or both. It holds no tensors.

    Attributes:
        chain: Its transforms. A tie that has none has a chain without links.
        acting: How many links at the chain's end run inside its layer.
        written: Whether the forward may write it in place.
        is_buffer: Whether the user's module has it as a buffer.
        varies: For eval and for training mode, whether deriving draws numbers or changes state. A
            compiled graph must know that before it derives anything.
        state: The keys of its running state.
    """

    chain: Chain
    acting: int = 0
    written: bool = False
    is_buffer: bool = False
    varies: tuple[bool, bool] = (False, False)
    state: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.state = [key for key, field in self.chain.declared.items() if field.role == "state"]

    @property
    def builds_full_tensor(self) -> bool:
        return len(self.chain.links) > self.acting

    def derive(
        self, given: Tensors, training: bool, memo: Memo | None = None
    ) -> tuple[Value, Tensors]:
        """The weight and its next state. Nothing is stored."""
        # Autograd may save the state, and the stored one is about to be overwritten.
        if self.state:
            given = given | {key: given[key].clone() for key in self.state}
        ctx = self.chain.context(training, None, memo)
        value, updates = derive_weight(self.chain, given, ctx, self.acting)
        return value.clone() if self.written and isinstance(value, Tensor) else value, updates


@dataclass(eq=False)
class Site:
    """One attribute of one module, through which a weight is read.

    A module is None where it is the reader itself, so that no cycle delays freeing it.

    Attributes:
        weight: What is read.
        owner: The module whose mode counts.
        stores: For each original that the links are given, its module and attribute.
        sources: The same for each tensor that they are given in derived form.
    """

    weight: Weight
    owner: nn.Module | None
    stores: dict[str, tuple[nn.Module | None, str]]
    sources: dict[str, tuple[nn.Module | None, str]]

    def training(self, reader: nn.Module) -> bool:
        return (reader if self.owner is None else self.owner).training

    def upstream(self, reader: nn.Module) -> list[tuple[nn.Module, "Site"]]:
        """The sites of the sources, each with its module."""
        places = [(reader if m is None else m, name) for m, name in self.sources.values()]
        return [(module, getattr(module, PART).sites[name]) for module, name in places]

    def varies(self, reader: nn.Module) -> bool:
        if self.weight.varies[1 if self.training(reader) else 0]:
            return True
        if not self.sources:
            return False
        return any([site.varies(m) for m, site in self.upstream(reader)])  # noqa: C419

    def is_unique(self, reader: nn.Module) -> bool:
        """Whether deriving the weight a second time may not give what the first has become."""
        return self.weight.written or self.varies(reader)

    def stored(self, reader: nn.Module, key: str) -> Tensor | None:
        """The original under a key, as it is now: FSDP swaps it as it gathers and frees."""
        if key not in self.stores:
            return None
        module, attribute = self.stores[key]
        store = reader if module is None else module
        parameters = getattr(store, PARAMETERS)
        holder = parameters if attribute in parameters else getattr(store, BUFFERS)
        tensor: Tensor | None = holder.get(attribute)
        return tensor

    def originals(self, reader: nn.Module) -> list[Tensor | None]:
        """All originals that the weight depends on."""
        inner = [tensor for m, site in self.upstream(reader) for tensor in site.originals(m)]
        return [self.stored(reader, key) for key in self.stores] + inner

    def is_sharded(self, reader: nn.Module) -> bool:
        return any([is_dtensor(tensor) for tensor in self.originals(reader)])  # noqa: C419

    def tensors(self, reader: nn.Module) -> Tensors:
        """What the links are given, whole."""
        tensors, name = {}, self.weight.chain.name
        for key in self.stores:
            tensor = self.stored(reader, key)
            if tensor is None:
                raise RuntimeError(f"{name!r} is derived from {key!r}, which has been removed.")
            if is_dtensor(tensor):
                raise RuntimeError(
                    f"{name!r} is read while {key!r} is sharded. Apply fully_shard to a module "
                    "that contains every layer that reads it, and call that module. Outside a "
                    "call, gather net.originals() with full_tensor() and use fr.derive."
                )
            store = self.stores[key][0]
            if tensor.is_meta and store is not None and swaps_tensors(store):
                raise ValueError(
                    f"{name!r} is read while accelerate has offloaded {key!r}, which another layer "
                    "holds. Offload the result of fr.materialize, or keep that layer on the device."
                )
            tensors[key] = tensor
        for key, (module, attribute) in self.sources.items():
            tensors[key] = getattr(reader if module is None else module, attribute)
        return tensors

    def advance(self, reader: nn.Module, tensors: Tensors, memo: Memo) -> Value:
        """Derive the weight in its owner's mode, and store its next state."""
        value, updates = self.weight.derive(tensors, self.training(reader), memo)
        for key, new in updates.items():
            old = tensors[key]
            if (old.shape, old.dtype) == (new.shape, new.dtype):
                old.copy_(new.detach())
            else:
                store, attribute = self.stores[key]
                buffers = getattr(reader if store is None else store, BUFFERS)
                buffers[attribute] = new.detach().clone()
        return value


@dataclass
class Draw:
    """What a weight was first derived from in a call, so that it can come out the same again.

    Attributes:
        state: Its running state before the call.
        random: The random generators' state before it was derived.
        versions: The in-place writes that its other originals had seen.
        memo: What the links of the call share.
        is_used: Whether the weight has been derived from it, and its next state stored.
    """

    state: Tensors
    random: list[Tensor]
    versions: list[int]
    memo: Memo
    is_used: bool = False

    def use(self, site: Site, reader: nn.Module, tensors: Tensors) -> Value:
        """Derive the weight, and store its next state if this is the first time."""
        if self.is_used:
            return self.repeat(site.weight, tensors, site.training(reader))
        self.is_used = True
        return site.advance(reader, tensors, self.memo)

    def repeat(self, weight: Weight, tensors: Tensors, training: bool) -> Value:
        """Derive the weight as it was derived the first time."""
        device = tensors[weight.chain.inputs[0]].device
        # A recomputation that has come to the place of the first draw must use the numbers up.
        at_first_draw = same_random_state(self.random, random_state(device))
        with contextlib.nullcontext() if at_first_draw else rewound(device, self.random):
            return weight.derive(tensors | self.state, training, self.memo)[0]
