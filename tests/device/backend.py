"""A second device whose memory and kernels are the CPU's. It cannot be unregistered.

It is no GPU. It refuses to mix its tensors with the CPU's, has a generator and a thread for
backward of its own, and logs whatever would make a host wait.
"""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import torch
from torch.utils import backend_registration, cpp_extension
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
ON_THE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These change or read only the description of a tensor, so the CPU's kernel can take ours.
VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
VIEWS |= {"set_", "is_set_to"}
# The result of these, or its size, depends on values.
READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim"}
READS |= {"bincount", "_linalg_svd", "_linalg_eigh", "_linalg_check_errors"}
logs = []


class Module(backend_registration._DummyBackendModule):
    """`torch.second`, with the part of `torch.cuda` that generators and checkpoints need."""

    generator, _initialized = torch.Generator(), True

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed ^ 1)

    manual_seed = manual_seed_all

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def device(self, index):
        return contextlib.nullcontext()


def load_guard():
    flags = [f"-I{folder}" for folder in cpp_extension.include_paths()]
    flags += [f"-L{folder}" for folder in cpp_extension.library_paths()]
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("guard.cpp"), Path(folder, "guard.so")
        command = ["c++", "-std=c++20", "-fPIC", "-shared", source, *flags, "-lc10", "-o", built]
        subprocess.run(command, check=True)
        torch.ops.load_library(built)


backend_registration._setup_privateuseone_for_python_backend("second", Module())
load_guard()
DEVICE = torch.device("second", 0)


@contextlib.contextmanager
def waits():
    """Give a list that fills with the name and the bytes of each read and each copy to the host."""
    logs.append([])
    try:
        yield logs[-1]
    finally:
        logs.pop()


def lent(memory):
    """Host memory as the device's. The result keeps its owner alive."""
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), DEVICE, memory.nbytes()
    )
    storage.owner = memory
    return storage


def laid_out(tensor, storage, model):
    geometry = model.storage_offset(), model.size(), model.stride()
    aten.set_.source_Storage_storage_offset.redispatch(ON_THE_CPU, tensor, storage, *geometry)
    torch._C._set_conj(tensor, model.is_conj())
    torch._C._set_neg(tensor, model.is_neg())
    return tensor


def host_view(tensor):
    memory = getattr(tensor.untyped_storage(), "owner", torch.UntypedStorage())
    return laid_out(torch.empty(0, dtype=tensor.dtype, device="cpu"), memory, tensor)


def device_view(host, tensor=None):
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    return laid_out(tensor, lent(host.untyped_storage()), host)


def inspect(name, given):
    """Raise where an accelerator would, and log what the host would wait for."""
    tensors = [x for x in tree_leaves(given) if isinstance(x, torch.Tensor)]
    if any(isinstance(x, torch.Generator) for x in given.values()):
        raise RuntimeError(f"{name} on {DEVICE} got a generator of the CPU")
    is_wait = name in READS
    if name == "copy_":
        is_wait = given["self"].is_cpu
    elif name.lstrip("_").startswith("index") and "indices" in given and not given["self"].is_cpu:
        is_wait = any(x is not None and x.dtype == torch.bool for x in given["indices"])
    elif any(x.is_cpu and x.ndim for x in tensors) or (name[-1] == "_" and tensors[0].is_cpu):
        raise RuntimeError(f"{name} got tensors on two devices, {DEVICE} and cpu")
    for log in logs if is_wait else ():
        log.append((name, tensors[0].nbytes))


def swap_generators():
    state = torch.get_rng_state()
    torch.set_rng_state(Module.generator.get_state())
    Module.generator.set_state(state)


def run_on_the_host(operator, *args, **kwargs):
    schema, name = operator._schema, operator.overloadpacket.__name__
    if name in VIEWS and operator is not aten.set_.default:
        return operator.redispatch(ON_THE_CPU, *args, **kwargs)
    if name == "_efficientzerotensor":  # Forward mode's zeros, which have no memory to lend.
        return aten.zeros(*args, **kwargs)
    given = dict(zip([each.name for each in schema.arguments], args, strict=False)) | kwargs
    views = []

    def lowered(tensor):
        views.append((tensor, tensor if tensor.is_cpu else host_view(tensor)))
        return views[-1][1]

    def raised(result):
        known = [tensor for tensor, host in views if host is result]
        return known[0] if known else device_view(result)

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(torch._C._DisableTorchDispatch())
        stack.enter_context(torch._C._AutoDispatchBelowADInplaceOrView())
        inspect(name, given)
        if torch.Tag.nondeterministic_seeded in operator.tags:
            swap_generators()
            stack.callback(swap_generators)
        args, kwargs = tree_map_only(torch.Tensor, lowered, (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        # Python gets a number where C++ had wrapped one in a tensor, so the overload may differ.
        expected = [given.get(each.name) for each in schema.arguments if str(each.type) == "Tensor"]
        is_exact = all(isinstance(each, torch.Tensor) for each in expected)
        result = (operator if is_exact else operator.overloadpacket)(*args, **kwargs)
        for tensor, host in views if schema.is_mutable else ():
            if (tensor.data_ptr(), tensor.shape) != (host.data_ptr(), host.shape):
                device_view(host, tensor)  # The kernel has resized it.
        return tree_map_only(torch.Tensor, raised, result)


def kernel_of(operator):
    return lambda *args, **kwargs: run_on_the_host(operator, *args, **kwargs)


def cell(kind):
    """The fused step of an RNN, which torch calls on every device but the CPU, from the CPU's."""

    def step(inputs, hidden, state, input_bias=None, hidden_bias=None):
        if input_bias is not None:
            inputs, hidden = inputs + input_bias, hidden + hidden_bias
        if kind == "lstm":
            i, f, g, o = (inputs + hidden).chunk(4, 1)
            state = i.sigmoid() * g.tanh() + f.sigmoid() * state
            return o.sigmoid() * state.tanh(), state, inputs
        size = state.shape[1]
        r, z = (inputs + hidden)[:, :-size].sigmoid().chunk(2, 1)
        return torch.lerp((inputs[:, -size:] + r * hidden[:, -size:]).tanh(), state, z), inputs

    return step


everything, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
everything.fallback(run_on_the_host, "PrivateUse1")
# torch's own versions of these would not reach the fallback, or would reach it in pieces.
for packet in (aten.copy_, aten.convolution, aten.convolution_backward, aten.native_group_norm):
    library.impl(packet.default, kernel_of(packet.default), "PrivateUse1")
for kind in ("lstm", "gru"):
    library.impl(f"_thnn_fused_{kind}_cell", cell(kind), "AutogradPrivateUse1")
