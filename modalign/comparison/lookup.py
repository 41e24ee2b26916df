"""The control for captions: no language model, only a training caption that retrieval finds."""

from dataclasses import replace

import numpy as np
import torch

from modalign.evaluation import caption_scores
from modalign.evaluation.captions import CaptionAgreement
from modalign.features.dataset import FeatureDataset
from modalign.models.model import RetrievalModel
from modalign.models.scoring import QUERIES_PER_BLOCK, correction
from modalign.training.experiment import Experiment
from modalign.training.scores import Scores, scored_modality_sets, written_scores

NEIGHBOURS = (1, 10, 25, 50, 100, 200, 400)
VALIDATION_ITEMS = 1000


class Lookup:
    """Of the training captions nearest to an item, takes the one that agrees most with the rest.

    A perceiver, trained for retrieval with its own defaults, finds them. Validation picks how many.
    """

    def __init__(self, captioning: Experiment) -> None:
        defaults = {"epochs": None, "batch_size": None, "dropout": None, "init_from": None, "start": None}
        settings = replace(captioning.settings, objective="retrieval", rerank=False, **defaults)  # type: ignore[arg-type]
        frozen = {
            name: tower for name, tower in captioning.frozen_towers.items() if name in captioning.encoders
        }
        self.experiment = Experiment(settings, captioning.pairs, towers=frozen)

    @torch.no_grad()
    def score(self, model: RetrievalModel) -> Scores:
        train, validation, test = map(self.experiment.dataset, ("train", "val", "test"))
        model.load_towers()
        vectors = model.network.embed_chunks(train.chunks(train.members("text"), "text")).cpu()
        agreement = CaptionAgreement(train.texts)

        def captions(
            dataset: FeatureDataset, items: torch.Tensor, modality_set: str, counts: tuple[int, ...]
        ) -> np.ndarray:
            """[counts, items]."""
            bias = correction(model, vectors, modality_set)
            chosen = []
            for block in (
                model.network.embed_chunks(dataset.chunks(items, modality_set)).cpu().split(QUERIES_PER_BLOCK)
            ):
                for nearest in (
                    (block @ vectors.T - bias).topk(min(max(counts), len(vectors))).indices.numpy()
                ):
                    votes = agreement.among(nearest)
                    chosen.append([nearest[votes[:count, :count].sum(1).argmax()] for count in counts])
            return np.array(train.texts, dtype=object)[np.array(chosen).T]

        modality_set = model.spec.modality_sets[0]
        items = validation.sample(modality_set, VALIDATION_ITEMS)
        references = [validation.items[item].captions for item in items.tolist()]
        ciders = [
            caption_scores(list(row), references).cider
            for row in captions(validation, items, modality_set, NEIGHBOURS)
        ]
        count = NEIGHBOURS[int(np.argmax(ciders))]
        modality_sets = scored_modality_sets(model, test)
        scores = written_scores(
            test,
            {
                modality_set: list(captions(test, test.members(modality_set), modality_set, (count,))[0])
                for modality_set in modality_sets
            },
        )
        scores.figures["neighbours"] = count
        return scores
