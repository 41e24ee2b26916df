"""Print a model's recall in each direction, under each of its scoring rules."""

import argparse

import modalign

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="A model's folder, or the id of an aligned model such as SigLIP.")
parser.add_argument("--data", default="scenes", help="A caption file or its folder.")
parser.add_argument("--split", default="test")
arguments = parser.parse_args()

scores = modalign.evaluate(arguments.model, arguments.data, split=arguments.split)
rules = {"cosine": scores} | {rule: scores.get(rule, {}) for rule in ("corrected", "reranked")}
for rule, directions in rules.items():
    for direction, recall in directions.items():
        if "_to_" in direction:
            figures = (f"{name} {value:.1f}" for name, value in recall.items())
            print(f"{direction}, {rule}:", *figures, sep="  ")
