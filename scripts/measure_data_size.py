"""Compare the methods on the first 200, 1,000, ... training items, and draw quality against size."""

import argparse
import math
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

import modalign
from modalign.comparison.charts import COLOURS
from modalign.datasets import load_pairs

DRAWN = ("perceiver", "converter", "cca")
TRAINING_ITEMS_PER_VALIDATION_ITEM = 6  # Someone with little to train on has little to validate on.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", required=True)
parser.add_argument("--sizes", type=int, nargs="+", default=[200, 1000, 6000])
parser.add_argument("--out", type=Path, default=Path("runs/data-size"))
arguments = parser.parse_args()

pairs, runs = load_pairs(arguments.data), {}
for size in arguments.sizes:
    validation = pairs.split("val")[: math.ceil(size / TRAINING_ITEMS_PER_VALIDATION_ITEM)]
    kept = {item.content_key for item in (*pairs.split("train")[:size], *validation, *pairs.split("test"))}
    subset = replace(pairs, items=[item for item in pairs.items if item.content_key in kept])
    runs[size] = modalign.compare(subset, methods=DRAWN, out=arguments.out / str(size))
    print(size, *(f"{name} {runs[size]['methods'][name]['mean_recall']:.1f}" for name in DRAWN), sep="; ")
    print(runs[size]["verdict"])

figure = Figure(figsize=(6, 3.4), layout="constrained")
axes = figure.subplots()
for name in DRAWN:
    rows = [results["methods"][name] for results in runs.values()]
    lows, highs = zip(*(row["intervals"]["mean_recall"] for row in rows), strict=True)
    axes.plot(list(runs), [row["mean_recall"] for row in rows], "o-", color=COLOURS[name], label=name)
    axes.fill_between(list(runs), lows, highs, color=COLOURS[name], alpha=0.12, linewidth=0)
axes.set(xscale="log", xlabel="training items", ylabel="mean recall")
axes.set_xticks(list(runs), [f"{size:,}" for size in runs])
axes.minorticks_off()
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
figure.savefig(arguments.out / "data_size.png", dpi=110)
