"""Torch's own samples of its operators and modules, as cases."""

import functools

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

from tests.measure.operators.checks import Case

OPERATORS = {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db}
MODULES = {info.name: info for info in module_db if not info.is_lazy}


def cases(name):
    """Return the valid calls of an operator or a module, in double precision if it has that."""
    torch.manual_seed(0)
    if name in MODULES:
        return _module_cases(MODULES[name])
    op = OPERATORS[name]
    dtypes = [
        d for d in (torch.float64, torch.float32, torch.long) if d in op.supported_dtypes("cpu")
    ]
    samples = op.sample_inputs("cpu", dtypes[0]) if dtypes else []
    return [_case(op, sample) for sample in samples]


def bad_cases(name):
    """Return the calls that an operator refuses."""
    op = OPERATORS.get(name)
    has_any = op is not None and op.error_inputs_func is not None
    return [_case(op, each.sample_input) for each in op.error_inputs("cpu")] if has_any else []


def _case(op, sample):
    return Case(op.op, (sample.input, *sample.args), sample.kwargs)


def _module_cases(info):
    found = []
    for training in (False, True) if info.train_and_eval_differ else (True,):
        options = {"device": "cpu", "dtype": torch.float64, "requires_grad": False}
        for sample in info.module_inputs_func(info, training=training, **options):
            made, given = sample.constructor_input, sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs).double().train(training)
            call = functools.partial(_call, module)
            found.append(Case(call, (dict(module.state_dict()), given.args, given.kwargs), {}))
    return found


def _call(module, state, args, kwargs):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return torch.func.functional_call(module, state, args, kwargs)


def spread(cases, count):
    """Return at most `count` of them, evenly spaced."""
    return cases[:: max(1, -(-len(cases) // count))]
