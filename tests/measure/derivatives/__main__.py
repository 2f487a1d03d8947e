"""Check derivatives through torch's layers.

python -m tests.measure.derivatives [--torch] [--all] [WORD...]
"""

import argparse
import sys
import warnings
from collections import defaultdict

import torch

from tests.measure.derivatives.compositions import compositions
from tests.measure.derivatives.layers import LAYERS
from tests.measure.derivatives.subject import TOLERANCE, Subject


def faults_of(name, through_torch):
    """The compositions that are wrong, with their errors, and those that raise, by message."""
    subject, wrong, raised = Subject(name), {}, defaultdict(list)
    for composition in compositions():
        try:
            error = subject.error(subject.torchs if through_torch else subject.ours, composition)
        except Exception as problem:
            raised[str(problem).partition("\n")[0][:110]].append(composition)
        else:
            if not error < TOLERANCE:
                wrong[composition] = error
    return wrong, raised


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the layers that contain one of these")
    parser.add_argument("--torch", action="store_true", help="use functional_call, not the library")
    parser.add_argument("--all", action="store_true", help="list every composition that fails")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    shown = None if options.all else 3

    names = [n for n in LAYERS if not options.words or any(word in n for word in options.words)]
    wrongs, raises = [], []
    for name in names:
        wrong, raised = faults_of(name, options.torch)
        if wrong:
            wrongs.append(len(wrong))
            worst = max(wrong.values())
            print(f"{name}: {len(wrong)} WRONG, by up to {worst:.1e}: {list(wrong)[:shown]}")
        if raised:
            raises.append(sum(map(len, raised.values())))
        for message, found in raised.items():
            print(f"{name}: {len(found)} raise {message!r}: {found[:shown]}", flush=True)
    print(
        f"torch {torch.__version__}, {len(names)} layers × {len(compositions())} compositions: "
        f"{sum(wrongs)} wrong in {len(wrongs)} layers, {sum(raises)} raise in {len(raises)} layers"
    )
    return bool(wrongs or raises)


if __name__ == "__main__":
    sys.exit(main())
