"""The CUDA tests, and then the CUDA benchmark: python -m tests.cuda"""

import subprocess
import sys

import torch

if not torch.cuda.is_available():
    sys.exit("There is no CUDA device.")
tests = ["pytest", "-q", "-k", "cuda or cudnn", "tests/call/test_recurrent.py", "tests/cuda"]
rows = [
    "narrow,",
    "ResNet",
    "masked step, distilgpt2",
    "LoRA step",
    "token",
    "lazy",
    "by row",
    "MAML",
]
benchmark = ["tests.measure.benchmarks", "--device", "cuda", "--seconds", "2", *rows]
sys.exit(max(subprocess.call([sys.executable, "-m", *command]) for command in (tests, benchmark)))
