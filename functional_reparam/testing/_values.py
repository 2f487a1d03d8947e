"""Checks of the weights that a transform gives."""

import copy
import pickle

import torch
from torch import Tensor

from .._base.protocol import Tensors, Transform
from .._originals.assign import assign
from .._originals.derive import derive
from .._weights.plan import as_links
from ._calculus import as_leaves, gradients
from ._subject import Start, Subject, in_double, precise, require, require_close, tolerance

_STEPS = 100


def check_constraint(subject: Subject) -> None:
    for dtype in subject.dtypes:
        start = subject.start(dtype)
        tensors = start.overridden()
        _require_member(start, tensors, "after init")
        _require_member(start, _trained(start, tensors), f"after {_STEPS} AdamW steps")


def _trained(start: Start, tensors: Tensors) -> Tensors:
    leaves = as_leaves(tensors, start.keys("fixed"))
    tensors = tensors | leaves
    target = torch.randn_like(start.subject.weight, dtype=precise(start.dtype))
    eps = 1e-3 if start.dtype == torch.float16 else 1e-8  # float16 rounds the default to zero.
    optimizer = torch.optim.AdamW(leaves.values(), lr=0.01, eps=eps, weight_decay=0.1, foreach=True)
    for _ in range(_STEPS):
        weight, updates = start.train(tensors)
        optimizer.zero_grad()
        (weight - target).abs().square().sum().backward()
        optimizer.step()
        tensors |= {key: value.detach() for key, value in updates.items()}
    with torch.no_grad():
        for _ in range(_STEPS if updates else 0):  # Running state lags, so let it catch up.
            tensors |= start.train(tensors)[1]
    return tensors


def _require_member(start: Start, tensors: Tensors, when: str) -> None:
    weight, constraint = start.derive(tensors).detach(), start.subject.constraint
    require(weight.isfinite().all(), f"the {start.dtype} weight is not finite {when}")
    if constraint is not None:
        holds = torch.as_tensor(constraint(in_double(weight), tolerance(start.dtype)))
        require(holds.dtype == torch.bool, f"constraint= must return bools, not {holds.dtype}")
        require(holds.all(), f"the constraint does not hold in {start.dtype} {when}")


def check_round_trip(subject: Subject) -> None:
    for dtype in subject.dtypes:
        start = subject.start(dtype)
        projected = start.derive(start.tensors)
        members = {"the weight that init gave": projected}
        for index, member in enumerate(subject.members):
            is_precise = torch.finfo(member.dtype).eps <= torch.finfo(dtype).eps
            if is_precise and (dtype.is_complex or not member.is_complex()):
                members[f"members[{index}]"] = member = member.detach().to(projected)
                _require_assigned(start, start.moved(start.tensors), member, f"members[{index}]")
        for what, member in members.items():
            again = subject.start(dtype, member)
            require_close(again.derive(again.tensors), member, f"init of {what} in {dtype}")
        _require_assigned(start, start.tensors, projected, "the weight that init gave")
        if not start.has_running_state():  # Stale state gives a weight outside the constraint.
            moved = start.moved()
            _require_assigned(start, moved, start.derive(moved), "a weight that it derived")


def _require_assigned(start: Start, tensors: Tensors, weight: Tensor, what: str) -> None:
    name = start.subject.name
    transforms = {name: start.subject.transform}
    assigned = assign(start.layer, start.others | tensors, transforms, {name: weight}, project=True)
    require_close(start.derive(assigned), weight, f"assign of {what} in {start.dtype}")


def check_dtypes(subject: Subject) -> None:
    for dtype in subject.dtypes:
        start = subject.start(dtype)
        tensors = start.moved()
        weight = start.derive(tensors)
        require(weight.dtype == dtype, f"a {dtype} weight derives to {weight.dtype}")
        doubled = start.derive({key: in_double(value) for key, value in tensors.items()})
        require_close(weight, doubled, f"{dtype} against double precision")
        _require_finite(start, tensors, "a random weight")


def check_degenerate(subject: Subject) -> None:
    zeros = torch.zeros_like(subject.weight, memory_format=torch.contiguous_format)
    weights = {"zeros": zeros, "ones": zeros + 1}
    if zeros.ndim > 1:
        flat = zeros.flatten(1)
        weights["an identity"] = torch.eye(*flat.shape).to(zeros).view_as(zeros)
    if zeros.ndim > 2:
        weights["a batch of identities"] = zeros + torch.eye(*zeros.shape[-2:]).to(zeros)
    for dtype in subject.dtypes:
        for what, weight in weights.items():
            start = subject.start(dtype, weight)
            _require_finite(start, start.tensors, f"init from {what}")
        zeroed = {key: torch.zeros_like(start.tensors[key]) for key in start.chain.inputs}
        _require_finite(start, start.tensors | zeroed, "an input of zeros")


def _require_finite(start: Start, tensors: Tensors, what: str) -> None:
    leaves = as_leaves(tensors, start.keys())
    trained, updates = start.train(tensors | leaves)
    weights = torch.stack([start.derive(tensors | leaves), trained])
    first = gradients(_probed([weights]), list(leaves.values()), create_graph=True)
    found = {"weight": [weights], "state": list(updates.values()), "gradient": first}
    if start.dtype != torch.float16:  # Its range is too small for second derivatives.
        found["second derivative"] = gradients(_probed(first), list(leaves.values()))
    for kind, values in found.items():
        finite = all(value.isfinite().all() for value in values)
        require(finite, f"{what} gives a {kind} that is not finite in {start.dtype}")


def _probed(tensors: list[Tensor]) -> Tensor:
    return torch.stack([in_double((t * torch.randn_like(t)).real).sum() for t in tensors]).sum()


def check_purity(subject: Subject) -> None:
    start = subject.start(subject.dtypes[0])
    tensors = start.moved()
    before = copy.deepcopy(tensors)
    weight = start.derive(tensors).clone()
    start.train(tensors)
    for key in tensors:
        require(torch.equal(tensors[key], before[key]), f"a call changes {key!r} in place")
    require_close(start.derive(tensors), weight, "a second call in eval mode")
    # The same tensors with new values, as after an optimizer step.
    later = start.moved()
    for key in start.keys("fixed"):
        tensors[key].copy_(later[key])
    require_close(start.derive(tensors), start.derive(later), "a call after an in-place step")


def check_copies(subject: Subject) -> None:
    start = subject.start(subject.dtypes[0])
    tensors = start.moved()
    twins = {"deep copy": copy.deepcopy(subject.transform)}
    twins["pickle"] = pickle.loads(pickle.dumps(subject.transform))
    for what, twin in twins.items():
        weights = derive(start.layer, start.others | tensors, {subject.name: twin})
        require_close(weights[subject.name], start.derive(tensors), f"the weight of a {what}")
        for link, other in zip(as_links(subject.transform), as_links(twin), strict=True):
            if isinstance(link, Transform) and _compares_by_value(link):
                require(link == other, f"a {what} of {link!r} does not equal it")


def _compares_by_value(link: Transform) -> bool:
    plain = (bool, int, float, str, tuple, type(None))
    has_eq = type(link).__eq__ is not object.__eq__
    return has_eq and all(isinstance(value, plain) for value in vars(link).values())
