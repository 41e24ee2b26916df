import argparse
import tempfile
from pathlib import Path

import torch

from modalign.datasets import load_pairs
from modalign.hardware import compute_dtype, describe_hardware
from scripts.benchmark import encoding, fusemix, language, recall, startup, training
from scripts.benchmark.timing import matrix_peak, report

SUITES = {
    "pictures": encoding.pictures,
    "texts": encoding.texts,
    "sounds": encoding.sounds,
    "files-to-model": training.files_to_model,
    "fusemix": fusemix.features_to_recall,
    "perceiver": training.perceiver_step,
    "captions": language.adapter_steps,
    "writing": language.writing,
    "recall": recall.recall,
    "large-recall": recall.large_recall,
    "startup": startup.startup,
}

parser = argparse.ArgumentParser(description="Time modalign beside its peers on the CPU.")
parser.add_argument("--data", default="scenes", help="Captioned pictures. The default ones are synthetic.")
parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()

torch.manual_seed(0)
pairs, cpu = load_pairs(arguments.data), torch.device("cpu")
dtype = compute_dtype("auto", cpu)
peak = matrix_peak(dtype, cpu)
print(describe_hardware(cpu), f"torch {torch.__version__}", pairs.name, sep="; ")
print(f"Matrix-product peak in {dtype}: {peak / 1e9:.0f} GFLOP/s")
print("Columns: time, time over ours, rise in resident memory.")
for name in arguments.only:
    with tempfile.TemporaryDirectory() as folder:
        for row in SUITES[name](pairs, Path(folder)):
            report(row, arguments.rounds, peak)
