"""Check torch.func on tiny transformers.

python -m tests.measure.architectures [--torch] [WORD...]
"""

import argparse
import sys
import warnings
from collections import Counter

import torch
import transformers

from tests.measure.architectures.catalogue import ARCHITECTURES
from tests.measure.architectures.jobs import JOBS, Case, our_verdict, verdict

WORST_FIRST = ["WRONG", "raises", "eager", "loops", "right"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the names that contain one of these")
    parser.add_argument("--torch", action="store_true", help="use functional_call and torch's vmap")
    parser.add_argument("--jobs", type=lambda text: text.split(","), default=JOBS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()

    names = [n for n in ARCHITECTURES if not options.words or any(w in n for w in options.words)]
    counts, factored = Counter(), Counter()
    for name in names:
        case, found = Case(name), {}
        for job in [job for job in options.jobs if not (options.torch and job == "statistics")]:
            expected = case.with_loops(job)
            if options.torch:
                found[job] = verdict(case, job, expected, case.torchs, torch.func.vmap)
            else:
                found[job] = our_verdict(case, job, expected)
            if found[job] != "right":
                print(f"{name}, {job}: {found[job]}", flush=True)
        factored["half"] += case.factored > 0.5
        factored["nine tenths"] += case.factored > 0.9
        counts[next(w for w in WORST_FIRST if any(v.startswith(w) for v in found.values()))] += 1
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    tally = ", ".join(f"{word}: {counts[word]}" for word in WORST_FIRST[::-1])
    print(f"{versions}, {len(names)} architectures by their worst job. {tally}")
    print(f"With more than this share of their matrices factored: {dict(factored)}")
    return bool(counts["WRONG"] or counts["raises"])


if __name__ == "__main__":
    sys.exit(main())
