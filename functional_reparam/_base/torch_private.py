"""Every private torch name that the library uses, each with the reason."""

import contextlib
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from operator import attrgetter, itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._functorch import autograd_function, pyfunctorch
from torch._functorch import vmap as _vmap
from torch.autograd import forward_ad
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.nn.utils import parametrize
from torch.optim import swa_utils
from torch.overrides import TorchFunctionMode
from torch.utils import _device, _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")
_FRAME_CALLBACK = torch._C._dynamo.eval_frame.get_eval_frame_callback
_VERSION = attrgetter("_version")
_GRADIENT_HOOKS = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
BEFORE_2_13 = tuple(map(int, torch.__version__.split(".")[:2])) < (2, 13)  # Not so 2.13.0a0.

# Entries of a module's __dict__. The public accessors cannot seat a non-Parameter as a parameter,
# and they hide None entries and second names.
PARAMETERS = "_parameters"
BUFFERS = "_buffers"
CHILDREN = "_modules"
NON_PERSISTENT = "_non_persistent_buffers_set"
FORWARD_HOOKS = "_forward_hooks"
FORWARD_PRE_HOOKS = "_forward_pre_hooks"
FORWARD_PRE_HOOKS_WITH_KWARGS = "_forward_pre_hooks_with_kwargs"
BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
# What a bare module holds, so that a copy can tell torch's bookkeeping from the user's attributes.
BOOKKEEPING = frozenset(vars(nn.Module()))
HOOKS = tuple(key for key, value in vars(nn.Module()).items() if type(value) is OrderedDict)
# The others only hold flags for these.
HOOKS_OF = itemgetter(*[key for key in HOOKS if key.endswith("hooks")])
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl  # As Parameter has.
# An RNN caches its weights in the first two; the third names them.
RNN_WEIGHTS = "_flat_weights"
RNN_WEIGHT_REFS = "_flat_weight_refs"
RNN_NAMES = "_flat_weights_names"
# The base class that BatchNorm, InstanceNorm and SyncBatchNorm share, and that of the batch norms.
NORM_LAYER = nn.modules.batchnorm._NormBase
BATCH_NORM = nn.modules.batchnorm._BatchNorm
LOSS = nn.modules.loss._Loss  # The base class of all losses.
GROUPED_MM: Callable[..., Tensor] = (
    torch._grouped_mm
)  # What `functional.grouped_mm` calls, and all that a mode sees.
# torch.func's own pytrees, for the arguments of an operator.
pytree: Any = _pytree
# What a mode is shown of an `autograd.Function` under torch.func.
CUSTOM_FUNCTION: Any = autograd_function.custom_function_call
is_any_autocast_on: Callable[[], bool] = torch._C._is_any_autocast_enabled
current_level = _functorch.current_level  # That of the innermost running transform.
# The names of the nodes of a `once_differentiable` backward and of a reentrant checkpoint.
ONCE_DIFFERENTIABLE, REENTRANT_CHECKPOINT = "torch::autograd::Error", "CheckpointFunctionBackward"
# The kernels under pack_padded_sequence and pad_packed_sequence, and the test with which
# TransformerEncoder chooses nested tensors. None of them has a rule for vmap.
PACK, PAD = torch._pack_padded_sequence, torch._pad_packed_sequence
MASK_IS_LEFT_ALIGNED = torch._nested_tensor_from_mask_left_aligned
# The fused weight norm, which makes one pass over the weight each way. It is right to first order.
WEIGHT_NORM = torch._weight_norm_interface
TORCH_WEIGHT_NORM = torch._weight_norm  # What torch's own weight_norm calls.
WEIGHT_NORM_BACKWARD = torch.ops.aten._weight_norm_interface_backward.default
# One call for a list of small tensors, where a loop in Python would cost more than the work.
MULTIPLY_EACH = torch._foreach_mul
JOIN: Any = torch._utils._flatten_dense_tensors
SPLIT_LIKE: Any = torch._utils._unflatten_dense_tensors
# The part of a convolution's forward that takes the weight as an argument.
CONVOLVE = "_conv_forward"
# The documented way to see each operator that runs, which has no public import path.
DispatchMode: Any = TorchDispatchMode
COMPILE_WRAPPER = "OptimizedModule"  # The class of `torch.compile(module)`.
# Where module.compile() keeps its compiled call, which is bound to that very module.
COMPILED_CALL = "_compiled_call_impl"
APPLY = "_apply"  # What `to`, `float` and their like call on each module.
# What `DataParallel` calls on each module to copy it to another device.
REPLICATE = "_replicate_for_data_parallel"
# Rebuilds an RNN's cache of its weights, which would then outlive their call.
RNN_REFRESH = "_init_flat_weights"
# What torch's checkpoint and compile wrappers add to the names of the tensors inside them.
WRAPPER_NAMES = ("_checkpoint_wrapped_module", "_orig_mod")
# The functions that turn a key of `named_parameters` back into its tensor with getattr,
# and then insist on a Parameter or store it again. They take no hint, and may start from a module
# that is not ours.
_BOOKKEEPERS = {
    "torch.nn.modules.module": ("get_parameter", "get_buffer", "register_parameter"),
    "torch.distributed.checkpoint.state_dict": ("_get_fqns",),
    "torch.distributed.fsdp._fully_shard._fsdp_param": ("reset_sharded_param",),
    "torch.fx.graph_module": ("_copy_attr",),
    "accelerate.utils.modeling": ("set_module_tensor_to_device",),
}


def is_compile_wrapper(module: nn.Module) -> bool:
    """Return whether `torch.compile(module)` made this. The class has no public name."""
    return type(module).__name__ == COMPILE_WRAPPER and "_orig_mod" in vars(module)[CHILDREN]


def rewrap_compiled(wrapper: Any, original: nn.Module, compiled: bool) -> None:
    """Point the copy of a `torch.compile` wrapper at its own child, not at the original's."""
    if compiled:
        vars(wrapper)["dynamo_ctx"] = vars(original)["dynamo_ctx"]
        wrapper._initialize()
    else:
        vars(wrapper)["forward"] = vars(wrapper)[CHILDREN]["_orig_mod"]


def constant_while_tracing(function: _Function) -> _Function:
    """Do what `torch.compiler.assume_constant_result` does, without importing dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_sharded(module: nn.Module) -> bool:
    """Return whether FSDP manages this module. Importing FSDP only to ask would be slow."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel))


def legacy_hook_target(hook: object) -> str | None:
    """Return the tensor that a hook of torch's prune, weight_norm or spectral_norm recomputes."""
    if any(cls.__module__.startswith("torch.nn.utils.") for cls in type(hook).__mro__):
        return getattr(hook, "_tensor_name", None) or getattr(hook, "name", None)
    return None


def parametrize_is_caching() -> bool:
    """Return whether `parametrize.cached()` is on. Its cache is keyed by the original module."""
    return bool(parametrize._cache_enabled)


def in_torch_func() -> bool:
    """Return whether a `torch.func` transform is running. There is no public way to ask."""
    return bool(torch._C._are_functorch_transforms_active())


def torch_func_stack() -> list[str]:
    """Return the running transforms, outermost first: "Grad", "Jvp", "Vmap" or "Functionalize"."""
    return [level.key().name for level in _functorch.get_interpreter_stack() or ()]


def registered_container(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """Open a container that torch's pytrees know, with which transformers registers its outputs."""
    node = _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(value))
    if node is None:
        return None
    values, context = node.flatten_fn(value)
    return list(values), lambda values: node.unflatten_fn(values, context)


def flat_vmap(f: Any, size: int, tensors: list[Tensor], dims: list[int], randomness: str) -> Any:
    """Map a function from a list of tensors to a list, without `torch.func.vmap`'s own checks."""
    _vmap.lazy_load_decompositions()  # type: ignore[attr-defined]
    level = _functorch._vmap_increment_nesting(size, randomness)
    try:
        pairs = zip(tensors, dims, strict=True)
        results = f([_functorch._add_batch_dim(tensor, dim, level) for tensor, dim in pairs])
        return [_functorch._remove_batch_dim(result, level, size, 0) for result in results]
    finally:
        _functorch._vmap_decrement_nesting()


def as_batched(stack: Tensor, level: int) -> Tensor:
    """Return a tensor whose first dimension has become that of a running `vmap`."""
    return _functorch._add_batch_dim(stack, 0, level)


def on_stacks(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor | None:
    """Run an entrywise function on the stacks of all members, if nothing but one `vmap` is on."""
    if torch.compiler.is_compiling() or torch_func_stack() != ["Vmap"] or in_forward_mode():
        return None
    if not all(
        _functorch.is_batchedtensor(x) and not _functorch.maybe_get_bdim(x) for x in tensors
    ):
        return None
    level = current_level()
    with outside_torch_func(), without_function_modes():
        result = function(*map(_functorch.get_unwrapped, tensors))
    return as_batched(result, level)


def vmap_randomness() -> dict[int, str]:
    """Return the `randomness=` of each running `vmap` by its level, outermost first."""
    levels: Any = pyfunctorch.retrieve_all_functorch_interpreters()
    return {each.level(): each.randomness() for each in levels if each.key().name == "Vmap"}


def without_batching(tensor: Tensor) -> Tensor:
    """Return the tensor that autograd sees in place of a batched one."""
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def level_of(tensor: Tensor) -> int:
    """Return the level of a tensor's outermost wrapper, or 0 if it has none that is running."""
    return max(_functorch.maybe_get_level(tensor), 0)


def gradient_levels(tensor: Tensor) -> list[int]:
    """Return the levels in which a tensor needs a gradient. Ordinary autograd is level 0."""
    layers = [each for each in wrappers(tensor) if not _functorch.is_batchedtensor(each)]
    with torch._C.DisableTorchFunction():
        return [level_of(each) for each in layers if each.requires_grad]


def is_python_operator(func: Any) -> bool:
    """Return whether `torch.library.custom_op` made this. Its tangents are taken for zero."""
    return (
        isinstance(func, torch._ops.OpOverload) and func._name in torch._library.custom_ops.OPDEFS
    )


def is_foreign_operator(func: Any) -> bool:
    """Return whether this is called through `torch.ops`, and so is known by no public function."""
    return isinstance(func, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket))


def has_autocast_rule(name: str) -> bool:
    """Return whether autocast casts the arguments of this aten operator, on some device."""
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return False
    names = {getattr(packet, overload).name() for overload in packet.overloads()}
    return any(
        torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
        for name in filter(torch._C._dispatch_has_kernel, names)
        for key in ("AutocastCPU", "AutocastCUDA", "AutocastMPS")
    )


def refuses_requires_grad() -> bool:
    """Return whether `requires_grad_()` would raise here. torch.func allows it only to itself."""
    return in_torch_func() and not _functorch.get_inplace_requires_grad_allowed()


def outside_torch_func() -> AbstractContextManager[Any]:
    """Suspend the running transforms, for work on ordinary tensors."""
    return pyfunctorch.temporarily_clear_interpreter_stack()


@contextlib.contextmanager
def sharing_draws(first_level: int) -> Iterator[None]:
    """Give `randomness="same"` to each `vmap` from this level in, and to all that forbid draws.

    A batched tensor knows only the number of its level, so a new level can stand in for the old.
    """
    with outside_torch_func() as layers:
        undo: list[Callable[[], Any]] = []
        try:
            for layer in reversed(layers):
                _functorch.push_dynamic_layer_stack(layer)
                undo.append(_functorch.pop_dynamic_layer_stack)
                level: Any = pyfunctorch.retrieve_current_functorch_interpreter()
                if level.key().name == "Vmap" and (
                    level.level() >= first_level or level.randomness() == "error"
                ):
                    size = level.batch_size()
                    undo.pop()()
                    _functorch._vmap_increment_nesting(size, "same")
                    undo.append(_functorch._vmap_decrement_nesting)
            yield
        finally:
            while undo:
                undo.pop()()


@contextlib.contextmanager
def allowing_saving_hooks() -> Iterator[None]:
    """Lift the ban on saved-tensor hooks, and so on checkpoints, that `torch.func.grad` sets."""
    ban = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    try:
        torch._C._autograd._saved_tensors_hooks_enable()
        yield
    finally:
        if ban is not None:
            torch._C._autograd._saved_tensors_hooks_disable(ban)


def wrappers(tensor: Tensor) -> list[Tensor]:
    """Return a tensor and each that `torch.func` has wrapped inside it, ending with the ordinary
    one.
    """
    found = [tensor]
    while _functorch.is_functorch_wrapped_tensor(found[-1]):
        found.append(_functorch.get_unwrapped(found[-1]))
    return found


def is_batched(tensor: Tensor) -> bool:
    """Return whether `batch_levels` has any, and soon for an ordinary tensor."""
    return _functorch.is_functorch_wrapped_tensor(tensor) and bool(batch_levels(tensor))


def batch_levels(tensor: Tensor) -> list[int]:
    """Return the levels of the `vmap`s in which a tensor is batched, innermost first."""
    batched = filter(_functorch.is_batchedtensor, wrappers(tensor))
    return list(map(_functorch.maybe_get_level, batched))


def values_by_member(tensor: Tensor) -> Tensor:
    """Return the ordinary tensor inside a batched one, with a leading dimension for each
    `batch_levels`.

    Call it outside torch.func.
    """
    layers = wrappers(tensor)
    values, front = layers[-1].detach(), 0
    for layer in filter(_functorch.is_batchedtensor, reversed(layers)):
        values, front = values.movedim(front + _functorch.maybe_get_bdim(layer), 0), front + 1
    return values


def memory_of(tensor: Tensor) -> int:
    """Return a number that is the same for a tensor, its views and its `.data`, also under
    torch.func.
    """
    plain = unwrapped(tensor)
    has_storage = torch._C._has_storage(plain)
    return int(torch._C._storage_id(plain)) if has_storage else id(plain)  # type: ignore[attr-defined]


@contextlib.contextmanager
def without_modes_or_transforms() -> Iterator[None]:
    """Hide work on ordinary tensors from torch.func, from modes and from selective checkpoints."""
    with torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction(), without_dispatch_modes():
        yield


def hidden(function: _Function) -> _Function:
    """Run a function as `without_modes_or_transforms` would. No interrupt can leave these on."""

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        with torch._C._DisableFuncTorch(), without_function_modes(), without_dispatch_modes():
            return function(*args)

    return run  # type: ignore[return-value]


def function_modes() -> list[Any]:
    """Return the `TorchFunctionMode`s that are on. One that is handling a call is off meanwhile."""
    return torch.overrides._get_current_function_mode_stack()  # type: ignore[no-any-return]


def dispatch_modes() -> list[Any]:
    """Return the `DispatchMode`s that are on."""
    return _get_current_dispatch_mode_stack()


def without_function_modes() -> AbstractContextManager[Any]:
    """Hide bookkeeping from every `__torch_function__`."""
    return torch._C.DisableTorchFunction()


def run_without_function_modes(function: Callable[..., _Result], *args: Any) -> _Result:
    """Run bookkeeping without the modes that are on, which would be told of each shape it reads."""
    if torch.compiler.is_compiling() or not torch._C._is_torch_function_mode_enabled():
        return function(*args)
    guard = without_function_modes()
    # The second exit covers an interrupt that lands just before the first.
    try:
        try:
            guard.__enter__()
            return function(*args)
        finally:
            guard.__exit__(None, None, None)
    finally:
        guard.__exit__(None, None, None)


def in_forward_mode() -> bool:
    """Return whether a dual level of `torch.autograd.forward_ad` is open, as under `jvp`."""
    return bool(forward_ad._current_level >= 0)


def at_most_first_order(tensors: Iterable[Tensor]) -> bool:
    """Return whether at most one derivative can be taken of what is computed from these tensors
    now.

    Ordinary autograd may take any number, if it is recording around the running transforms.
    """
    orders = torch_func_stack().count("Grad") + _count_forward_levels()
    return orders <= 1 and not (
        torch.is_grad_enabled() and any(unwrapped(tensor).requires_grad for tensor in tensors)
    )


def count_derivatives(tensors: Iterable[Tensor]) -> int:
    """Count the derivatives that can be taken in these tensors. Ordinary autograd counts as two."""
    levels = {level for tensor in tensors for level in gradient_levels(tensor)}
    is_recorded = torch.is_grad_enabled() and 0 in levels
    return len(levels - {0}) + _count_forward_levels() + (2 if is_recorded else 0)


def _count_forward_levels() -> int:
    return torch_func_stack().count("Jvp") or (1 if in_forward_mode() else 0)


def is_differentiated(tensor: Tensor) -> bool:
    """Return whether `torch.func` takes a derivative through this tensor, at any level."""
    forward_levels = {
        level.level()
        for level in _functorch.get_interpreter_stack() or ()
        if level.key().name == "Jvp"
    }
    while _functorch.is_functorch_wrapped_tensor(tensor):
        level = _functorch.maybe_get_level(tensor)
        if _functorch.is_gradtrackingtensor(tensor) and level > 0:  # A finished level is negative.
            if tensor.requires_grad:
                return True
            if level in forward_levels and (tensor.is_floating_point() or tensor.is_complex()):
                return True
        tensor = _functorch.get_unwrapped(tensor)
    return False


def unwrapped(tensor: Tensor) -> Tensor:
    """Return the ordinary tensor inside `torch.func`'s wrappers, for checks only."""
    return torch.func.debug_unwrap(tensor)


def has_values(tensor: Tensor) -> bool:
    """Return whether Python can read this tensor: it is not meta, fake or being traced."""
    if torch.compiler.is_compiling() or tensor.is_meta:
        return False
    return not isinstance(unwrapped(tensor), torch._subclasses.FakeTensor)


def version(tensor: Tensor) -> int:
    """Return the count of in-place writes that autograd has seen. Inference tensors keep none."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def versions(tensors: Collection[Tensor]) -> list[int]:
    """Return the `version` of each tensor, at a third of the cost of a loop."""
    try:
        return list(map(_VERSION, tensors))
    except RuntimeError:
        return list(map(version, tensors))


def version_watch(tensor: Tensor) -> Tensor:
    """Return a tensor that shares this one's count of writes and, where possible, none of its
    memory.
    """
    if in_torch_func() or tensor.is_inference() or tensor.layout != torch.strided:
        return tensor
    with without_dispatch_modes():
        alias = tensor.detach()
        if type(alias) is not Tensor:
            return tensor
        alias.data = tensor.new_empty(0)
    return alias


def watched_copy(tensor: Tensor) -> Tensor:
    """Return a copy of which `is_unwritten` can tell, without reading it, that nothing has written
    it.

    Copy-on-write memory notices even the writes that bump no version counter.
    """
    copy = tensor.clone()
    return torch._lazy_clone(copy) if _can_watch(copy) else copy


def is_unwritten(copy: Tensor) -> bool:
    """Return True if a `watched_copy` is surely unchanged.

    Some operators count a read as a write.
    """
    return _can_watch(copy) and torch._C._is_cow_tensor(copy)  # type: ignore[attr-defined]


def _can_watch(tensor: Tensor) -> bool:
    is_plain = is_eager_autograd() and type(tensor) is Tensor and tensor.layout == torch.strided
    return is_plain and (tensor.is_cpu or tensor.is_cuda) and not tensor.is_quantized


def asks_subclasses() -> bool:
    """Return False inside `plain_tensors`, where a subclass has had its say."""
    return torch._C._is_torch_function_enabled()


def plain_tensors() -> AbstractContextManager[Any]:
    """Make operations ignore the Python subclasses of their arguments."""
    return torch._C.DisableTorchFunctionSubclass()


def output_padding(layer: Any, input: Tensor, size: list[int] | None) -> list[int]:
    """Return the padding with which a transposed convolution reaches an output size."""
    settings = layer.stride, layer.padding, layer.kernel_size, len(layer.stride), layer.dilation
    return layer._output_padding(input, size, *settings)  # type: ignore[no-any-return]


def after_backward(callback: Callable[[], None]) -> None:
    """Have the running backward pass end with a call."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def view_base(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of."""
    return tensor._base


def any_in_batch(flags: Tensor) -> bool:
    """Return whether any flag is set, in any member of the running `vmap` batches."""
    inner = unwrapped(flags)
    with torch._C._DisableFuncTorch():
        return bool(inner.any())


def same_in_batch(tensor: Tensor) -> list[int] | None:
    """Return the entries of a vector, if all members of the running `vmap`s agree on them."""
    entries = [unwrapped(entry) for entry in tensor.unbind()]
    with torch._C._DisableFuncTorch():
        values = [entry.unique().tolist() for entry in entries]
    return [value[0] for value in values] if all(len(value) == 1 for value in values) else None


def assert_in_graph(condition: Tensor, message: str) -> None:
    """Check a value in a way that `torch.compile` and `torch.export` keep in the graph."""
    torch._assert_async(condition, message)


def is_jit_tracing() -> bool:
    """Return whether `torch.jit.trace` is recording. It cannot record a view as another dtype."""
    return torch._C._is_tracing()


def is_eager_autograd() -> bool:
    """Return whether eager reverse mode is all that runs."""
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0:
        return False
    return not (torch._C._are_functorch_transforms_active() or torch._C._is_tracing())


def is_plain_autograd(*tensors: Tensor) -> bool:
    """Return whether eager reverse mode is all that acts on these ordinary CPU tensors."""
    return is_eager_autograd() and all(
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not _functorch.is_legacy_batchedtensor(tensor)  # As under is_grads_batched=True.
        for tensor in tensors
    )


def in_backward() -> bool:
    """Return whether autograd is running this code, as it does to recompute a checkpoint."""
    return backward_pass() != -1


def has_gradient_hooks(tensors: Collection[Tensor]) -> bool:
    """Return whether `register_hook` or its like was called on one of these leaves."""
    return any(map(any, map(_GRADIENT_HOOKS, tensors)))


def has_default_device() -> bool:
    """Return whether `torch.set_default_device` or `with torch.device(...)` is in force."""
    return any(isinstance(mode, _device.DeviceContext) for mode in function_modes())


def may_be_in_a_graph(*tensors: Tensor) -> bool:
    """Return False if only Python holds these leaves. A graph that one enters holds it too."""
    return bool(max(map(Tensor._use_count, tensors), default=0) > 1)  # type: ignore[attr-defined]


def next_node_number() -> int:
    """Return the number that this thread's next autograd node gets."""
    return int(torch._C._autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    """Return an autograd node's number, which tells the nodes of one call from earlier ones."""
    return int(node._sequence_nr())


def drop_mode(mode: TorchFunctionMode) -> None:
    """Leave a mode if it is on. After an interrupt it may or may not be."""
    modes = function_modes()
    if modes and modes[-1] is mode:
        mode.__exit__(None, None, None)
    elif any(each is mode for each in modes):  # Two were off, and came back in the other order.
        top = torch.overrides._pop_mode()
        drop_mode(mode)
        torch.overrides._push_mode(top)


def composite_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Return attention's output and weights, from plain operators.

    The public switch, `sdpa_kernel`, reaches all threads.
    """
    return torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)  # type: ignore[no-any-return]


def asked_by_bookkeeper() -> bool:
    """Return whether the calling property is read by one of those, which want the stored tensor."""
    frame = sys._getframe(2)
    while frame.f_code.co_name == "__getattr__" and frame.f_back is not None:
        frame = frame.f_back  # A wrapper, such as torch.compile's, asks for somebody else.
    return frame.f_code.co_name in _BOOKKEEPERS.get(frame.f_globals.get("__name__", ""), ())


def fx_tracer() -> Any:
    """Return the tracer of `torch.fx` that is running this code, or None."""
    frame: Any = sys._getframe() if is_fx_symbolic_tracing() else None
    while frame is not None:
        tracer = frame.f_locals.get("self") if frame.f_code.co_name == "trace" else None
        if isinstance(tracer, torch.fx.Tracer):
            return None if dispatch_modes() else tracer  # `make_fx` traces real operators.
        frame = frame.f_back
    return None


def averaging() -> tuple[swa_utils.AveragedModel, nn.Module] | None:
    """Return the average and its source, if `AveragedModel` asks the caller in order to average.

    It may ask through the modules that contain the caller.
    """
    frame: Any = sys._getframe(2)
    while frame.f_globals is vars(nn.modules.module) and frame.f_back is not None:
        frame = frame.f_back
    if frame.f_code is not swa_utils.AveragedModel.update_parameters.__code__:
        return None
    average = frame.f_locals["self"]
    return (average, frame.f_locals["model"]) if average.n_averaged else None


def dynamo_is_on() -> bool:
    """Return whether dynamo traces this code, or will trace the functions that it calls."""
    return torch.compiler.is_compiling() or _FRAME_CALLBACK() is not None


def never_traced(function: _Function) -> _Function:
    """Do what `torch.compiler.disable` does, at no cost until dynamo is on."""
    disabled = torch._disable_dynamo(function)  # type: ignore[attr-defined]

    @functools.wraps(function, updated=())
    def either(*args: Any, **kwargs: Any) -> Any:
        return (disabled if dynamo_is_on() else function)(*args, **kwargs)

    return either  # type: ignore[return-value]


def break_graph(reason: str) -> None:
    """End dynamo's graph here. Under `fullgraph=True` the reason goes into the error."""
    torch._dynamo.graph_break(msg=reason)


def saving_hook() -> object:
    """Return the hook that now packs tensors for backward, or None. Each checkpoint has its own."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None else hooks[0]


def drop_saving_hook(hook: object) -> None:
    """Stop packing tensors with a hook if it is on. After an interrupt it may or may not be."""
    if saving_hook() is hook:
        torch._C._autograd._pop_saved_tensors_default_hooks()


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Hide bookkeeping from selective checkpointing, which matches two runs op by op."""
    return torch._C._DisableTorchDispatch()


def backward_pass() -> int:
    """Return the number of the backward pass that is running this code, or -1."""
    return torch._C._current_graph_task_id()


def running_node() -> Any:
    """Return the autograd node for whose sake a checkpoint is being recomputed."""
    return torch._C._current_autograd_node()


def argument_names(operator: Any) -> list[str]:
    """Return the names of an aten operator's arguments, in order."""
    return [argument.name for argument in operator._schema.arguments]


def is_dtensor(tensor: object) -> bool:
    """Return whether a tensor is spread over ranks. Importing DTensor only to ask would be slow."""
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(tensor, package.DTensor)


def transposes_a_matrix(node: Any) -> bool:
    """Return whether the autograd node of a matrix swaps its two dimensions."""
    name = node.name()
    if name == "TransposeBackward0":
        return bool((node._saved_dim0 + node._saved_dim1) % 2)
    return bool(name == "TBackward0" or (name == "PermuteBackward0" and node._saved_dims[0] % 2))


def function_of_node(node: Any) -> type | None:
    """Return the `autograd.Function` that made an autograd node, if one did."""
    return getattr(node, "_forward_cls", None)


def dtype_of_node(node: Any) -> torch.dtype:
    """Return the dtype of the first result of an autograd node."""
    return node._input_metadata[0].dtype  # type: ignore[no-any-return]
