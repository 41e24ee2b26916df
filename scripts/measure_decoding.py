"""Print caption models' CIDEr-D on validation pictures, for each beam width and length penalty."""

import argparse
from operator import methodcaller

import torch

import modalign
from modalign.datasets import load_pairs
from modalign.evaluation import caption_scores
from modalign.features.dataset import FeatureDataset
from modalign.training.scores import GENERATION_BATCH

PENALTIES = (0.0, 0.5, 1.0, 1.5)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="+")
parser.add_argument("--data", required=True)
parser.add_argument("--beams", type=int, nargs="+", default=[1, 3, 5])
parser.add_argument("--items", type=int, default=500)
arguments = parser.parse_args()

torch.set_grad_enabled(False)
items = load_pairs(arguments.data).split("val")[: arguments.items]
for folder in arguments.models:
    model = modalign.load(folder)
    model.load_towers()
    dataset = FeatureDataset.encode(items, {"image": model.encoder("image")}, model.device)
    for beams in arguments.beams:
        found, references = [], []
        for chunk in dataset.chunks(torch.arange(len(items)), "image", GENERATION_BATCH):
            found += model.language_model.candidates(
                model.network.output_tokens(model.network.encode(chunk)),
                ["image"],
                model.network.prompt_for(chunk.features),
                beams,
                model.language.max_new_tokens,
                max(PENALTIES),
            )
            references += [items[place].captions for place in chunk.places.tolist()]
        for penalty in PENALTIES if beams > 1 else [1.0]:
            captions = [max(row, key=methodcaller("score", penalty)).text for row in found]
            cider = caption_scores(captions, references).cider
            print(f"{folder}; beams {beams}; penalty {penalty}; CIDEr-D {cider:.1f}", flush=True)
