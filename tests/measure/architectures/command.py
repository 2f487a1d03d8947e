"""The command line of a sweep that gives each architecture one verdict for each job."""

import argparse
import itertools
import warnings
from collections import Counter

import torch
import transformers

from tests.measure.architectures.catalogue import ARCHITECTURES


def sweep(description, jobs, verdict_of):
    """Print what is not right, and the counts. Return whether anything is wrong or raises."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("words", nargs="*", help="run only the names that contain one of these")
    parser.add_argument("--jobs", nargs="+", choices=list(jobs), default=list(jobs))
    options = parser.parse_args()
    words, jobs = options.words, options.jobs
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()

    names = [name for name in ARCHITECTURES if not words or any(w in name for w in words)]
    counts = {job: Counter() for job in jobs}
    for name, job in itertools.product(names, jobs):
        verdict = verdict_of(job, name)
        counts[job][verdict.split()[0].rstrip(":")] += 1
        if verdict not in ("right", "none"):
            print(f"{name}, {job}: {verdict}", flush=True)
    print(f"transformers {transformers.__version__}, {len(names)} architectures")
    for job, tally in counts.items():
        print(f"{job}: {dict(tally.most_common())}")
    return any(tally["WRONG"] or tally["raises"] for tally in counts.values())
