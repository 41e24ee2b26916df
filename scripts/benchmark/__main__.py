import argparse
import tempfile
from pathlib import Path
from pkgutil import resolve_name

import torch

from modalign.datasets import load_pairs
from modalign.hardware import choose_device, describe_hardware
from scripts.benchmark.inputs import Setup, random_models
from scripts.benchmark.timing import report

# Imported on use, so that a job needs only its own peers.
JOBS = {
    "pictures": "encoding:pictures",
    "texts": "encoding:texts",
    "sounds": "encoding:sounds",
    "perceiver": "perceiver:perceiver_step",
    "fusemix": "fusemix:features_to_recall",
    "adapters": "language:adapter_steps",
    "writing": "language:writing",
    "captioner": "language:files_to_captioner",
    "recall": "recall:recall",
    "large-recall": "recall:large_recall",
    "commands": "commands:commands",
    "writing-commands": "commands:writing",
    "compare": "commands:compare",
}
ON_ANY_DEVICE = ["pictures", "texts", "adapters", "writing"]

parser = argparse.ArgumentParser(description="Time modalign beside its peers.")
parser.add_argument("--data", default="scenes", help="Captioned pictures. The default ones are synthetic.")
parser.add_argument("--only", nargs="+", choices=JOBS)
parser.add_argument(
    "--seconds", type=float, default=10, help="The least time to spend on each side of a row."
)
parser.add_argument("--device", default="cpu")
parser.add_argument("--random-weights", action="store_true", help="Download no model: make the same shapes.")
arguments = parser.parse_args()
offered = ON_ANY_DEVICE if arguments.random_weights or arguments.device != "cpu" else list(JOBS)
if not set(arguments.only or ()) <= set(offered):
    parser.error(f"With --device or --random-weights, the jobs are {', '.join(offered)}.")

torch.manual_seed(0)
pairs, device = load_pairs(arguments.data), choose_device(arguments.device)
print(describe_hardware(device), f"torch {torch.__version__}", pairs.name, sep="; ")
print("Columns: median time, time over ours, rise in resident memory.")
with tempfile.TemporaryDirectory() as scratch:
    models = random_models(pairs, Path(scratch)) if arguments.random_weights else {}
    for name in arguments.only or offered:
        setup = Setup(pairs, Path(tempfile.mkdtemp(dir=scratch)), device, **models)
        for row in resolve_name(f"scripts.benchmark.{JOBS[name]}")(setup):
            report(row, arguments.seconds)
