"""Where a stateful module keeps the originals of one weight, and where its next state goes."""

from dataclasses import dataclass

from torch import Tensor, nn

from .._base.protocol import Context, Tensors
from .._base.torch_private import BUFFERS, PARAMETERS, is_dtensor
from .._modules.unsupported import PART, swaps_tensors
from .._weights.deferred.weight import Value
from .._weights.derive import Weight


@dataclass(eq=False)
class Site:
    """One attribute of one module, through which a weight is read.

    A module is None where it is the reader itself, so that no cycle delays freeing it.

    Attributes:
        weight: What is read.
        owner: The module whose mode counts.
        stores: For each original that the links are given, its module and attribute.
        sources: The same for each tensor that they are given in derived form.
        state: The keys of its running state.
    """

    weight: Weight
    owner: nn.Module | None
    stores: dict[str, tuple[nn.Module | None, str]]
    sources: dict[str, tuple[nn.Module | None, str]]

    def __post_init__(self) -> None:
        self.state = [key for key, f in self.weight.chain.declared.items() if f.role == "state"]

    def training(self, reader: nn.Module) -> bool:
        return (reader if self.owner is None else self.owner).training

    def upstream(self, reader: nn.Module) -> dict[str, tuple[nn.Module, "Site"]]:
        """Return, by key, the site of each source, with its module."""
        places = {key: (reader if m is None else m, at) for key, (m, at) in self.sources.items()}
        return {key: (m, getattr(m, PART).sites[at]) for key, (m, at) in places.items()}

    def lineage(self, reader: nn.Module) -> list[tuple[nn.Module, "Site"]]:
        """Return this site and all that it depends on, each once."""
        found = [(reader, self)]
        seen: set[str] = set()
        for module, site in found:
            found += [each for key, each in site.upstream(module).items() if key not in seen]
            seen.update(site.sources)
        return found

    def varies(self, reader: nn.Module) -> bool:
        """Return whether the weight is random or changes state, or one of its sources does."""
        sites = self.lineage(reader) if self.sources else [(reader, self)]
        return any([site.weight.varying[1 if site.training(m) else 0] for m, site in sites])

    def must_derive_once(self, reader: nn.Module) -> bool:
        """Return True if the chain is random, stateful or written."""
        return self.weight.written or self.varies(reader)

    def stored(self, reader: nn.Module, key: str) -> Tensor | None:
        """Return the original under a key, as it is now: FSDP swaps it as it gathers and frees."""
        if key not in self.stores:
            return None
        holder, attribute = self.seat(reader, key)
        return holder.get(attribute)

    def seat(self, reader: nn.Module, key: str) -> tuple[Tensors, str]:
        """Return the dict that holds an original, and its name there."""
        module, attribute = self.stores[key]
        store = reader if module is None else module
        for kind in (PARAMETERS, BUFFERS):
            if attribute in getattr(store, kind):
                return getattr(store, kind), attribute
        return store.__dict__, attribute  # Where tensordict swaps in a plain tensor.

    def originals(self, reader: nn.Module) -> list[Tensor | None]:
        """Return all originals that the weight depends on."""
        return [site.stored(m, key) for m, site in self.lineage(reader) for key in site.stores]

    def is_sharded(self, reader: nn.Module) -> bool:
        return any([is_dtensor(tensor) for tensor in self.originals(reader)])

    def stored_tensors(self, reader: nn.Module) -> Tensors:
        """Return the originals that the links are given, whole."""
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
            if store is not None and tensor.is_meta and swaps_tensors(store):
                raise ValueError(
                    f"{name!r} is read while accelerate has offloaded {key!r}, which another layer "
                    "holds. Offload the result of fr.materialize, or keep that layer on the device."
                )
            tensors[key] = tensor
        return tensors

    def given(self, reader: nn.Module) -> Tensors:
        """Return all that the links are given. Each source is read as any code would read it."""
        tensors = self.stored_tensors(reader)
        for key, (module, attribute) in self.sources.items():
            tensors[key] = getattr(reader if module is None else module, attribute)
        return tensors

    def derive(self, given: Tensors, ctx: Context, lazy: bool = False) -> tuple[Value, Tensors]:
        """Return the weight and its next state. Nothing is stored."""
        if self.state:  # Autograd may save the state, and the stored one will be overwritten.
            given = given | {key: given[key].clone() for key in self.state}
        if self.weight.written:  # Likewise for the originals that take the write.
            given = {key: tensor.clone() for key, tensor in given.items()}
        value, updates = self.weight.derive(given, ctx, lazy)
        return value.clone() if self.weight.written else value, updates  # type: ignore[union-attr]

    def advance(self, reader: nn.Module, given: Tensors, ctx: Context) -> Value:
        """Derive the weight, and store its next state."""
        value, updates = self.derive(given, ctx)
        for key, new in updates.items():
            old = given[key]
            if (old.shape, old.dtype) == (new.shape, new.dtype):
                old.copy_(new.detach())
            else:
                store, attribute = self.stores[key]
                buffers = getattr(reader if store is None else store, BUFFERS)
                buffers[attribute] = new.detach().clone()
        return value
