"""Run torch's samples of all its operators and modules through `fr.func.vmap` and `remat`.

    python -m tests.measure.operators [--most 6] [--checks values,gradients] [part of a name ...]

It prints each case that differs from a loop, and exits with 1 if one gave a wrong number.
"""

import argparse
import collections
import sys
import warnings

import torch

from tests.measure.operators import checks, samples

# Their results are whatever the memory held, or draws in another order than torch's.
UNREPEATABLE = ("empty", "new_empty", "resize_", "nn.functional.rrelu")


def outcomes(name, chosen, most):
    for check in chosen:
        source = samples.bad_cases if check == "errors" else samples.cases
        for number, case in enumerate(samples.spread(source(name), most)):
            try:
                getattr(checks, check)(case)
            except checks.NoOracle:
                continue
            except Exception as error:
                kind = "wrong" if isinstance(error, AssertionError) else "raises"
                print(f"{kind}: {name} {check} {number}: {' '.join(str(error).split())[:160]}")
                yield kind
            else:
                yield "right"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--most", type=int, default=6, help="samples for each operator")
    parser.add_argument("--checks", default="values,errors,gradients,recomputed")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    counts = collections.Counter()
    for name in [*samples.OPERATORS, *samples.MODULES]:
        if any(part in name for part in args.names) and not name.startswith(UNREPEATABLE):
            counts.update(outcomes(name, args.checks.split(","), args.most))
    print(dict(counts))
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
