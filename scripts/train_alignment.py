"""Train one alignment, and print how it does on the validation split."""

import argparse

import modalign

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="scenes", help="A caption file or its folder.")
parser.add_argument("--fusion", default="perceiver")
parser.add_argument("--out", help="The model's folder. The same command again resumes.")
parser.add_argument("--config", help="A YAML file with any other settings.")
arguments = parser.parse_args()

model = modalign.train(arguments.data, fusion=arguments.fusion, out=arguments.out, config=arguments.config)
scores = modalign.evaluate(model, arguments.data, split="val")
print(f"Saved in {model.folder}. Mean recall on validation: {scores['mean_recall']:.1f}")
