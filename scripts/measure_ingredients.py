"""Change one ingredient of training at a time, and print mean recall on the validation split."""

import argparse
from dataclasses import replace
from pathlib import Path

import modalign
from modalign.datasets import load_pairs

VARIANTS = {
    "default": {},
    "cca-start": {"start": "cca"},
    "averaged": {"fusion_options": {"converter": {"stack": 1}, "perceiver": {"grid": 8}}},
    "two-layers": {"encoder_options": {"image": {"layer": [-4, -1]}}},
    "no-dropout": {"dropout": 0.0},
    "tuned-layer": {"tune_layers": 1},
    "rerank": {"rerank": True},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", required=True)
parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
parser.add_argument("--fusions", nargs="+", default=["converter", "perceiver"])
parser.add_argument("--items", type=int, help="Train on the first so many, and validate on the first 500.")
parser.add_argument("--out", type=Path, default=Path("runs/ingredients"))
arguments = parser.parse_args()

pairs = load_pairs(arguments.data)
if arguments.items:
    kept = {"train": arguments.items, "val": 500, "test": None}
    pairs = replace(pairs, items=[item for split, end in kept.items() for item in pairs.split(split)[:end]])
for variant in arguments.only:
    for fusion in arguments.fusions:
        model = modalign.train(
            pairs, fusion=fusion, out=arguments.out / variant / fusion, **VARIANTS[variant]
        )
        scores = modalign.evaluate(model, pairs, split="val")
        rules = {
            "cosine": scores,
            **{rule: scores[rule] for rule in ("corrected", "reranked") if rule in scores},
        }
        figures = (f"{rule} {figures['mean_recall']:.1f}" for rule, figures in rules.items())
        print(variant, fusion, *figures, sep="; ", flush=True)
