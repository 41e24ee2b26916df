"""The retrieval objective: each item nearer to its own captions than to the batch's others."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from modalign import distributed
from modalign.evaluation import hubness, rank_embeddings
from modalign.features.dataset import Chunk, PairBatch
from modalign.models.connector import Loss
from modalign.models.embedder import Embedder
from modalign.models.model import RetrievalModel
from modalign.models.scoring import embed_dataset
from modalign.models.weights import own_state
from modalign.training.cca import fit_cca
from modalign.training.loop import ClosedForm, Stage
from modalign.training.objective import (
    SUMMARY_SAMPLE,
    Objective,
    fit_summary_norms,
    fit_token_norms,
    register_objective,
    summaries_of,
)
from modalign.training.reranking import reranker_stages

HEADS = (
    "log_scale",
    "fusion",
    "token_norms",
    "summary_norms",
    "shortcuts",
    "readout",
    "text_head",
    "word_head",
)
KEPT_QUERIES = {"media": 4096, "text": 8192}
CORRECTION_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)


@register_objective("retrieval")
class Retrieval(Objective):
    model: RetrievalModel
    network: Embedder
    teacher: Embedder | None = None
    writes_text = False

    def stages(self) -> Iterator[Stage | ClosedForm]:
        spec = self.model.spec
        yield ClosedForm("statistics", self.prepare)
        if spec.start in ("cca", "teacher") and not self.continues:
            _, seconds = self.experiment.solved_cca.get(spec.embedding_dim, (None, 0.0))
            yield ClosedForm("cca", self.apply_cca, seconds)
        if self.source:
            yield ClosedForm("source", self.copy_source)
        if self.network.fusion:
            learns = (*HEADS, *self.network.learning_towers)
            usable = self.continues or spec.start in ("cca", "aligned")
            yield Stage(
                "contrastive",
                self.loss,
                learns,
                self.batches,
                self.recall,
                self.recipe,
                may_keep_step_0=usable,
                main=True,
            )
        yield ClosedForm("hubness", self.calibrate_correction)
        if spec.reranker:
            yield from reranker_stages(self)

    def loss(self, batch: PairBatch) -> Loss:
        return self.network(batch, self.recipe.teacher_weight)

    def batches(self, items: Tensor, step: int) -> list[PairBatch]:
        batch = self.train.pair_batch(items, self.model.spec.modality_sets)
        if self.recipe.noise:
            batch = batch._replace(media=[self._with_noise(chunk) for chunk in batch.media])
        if self.teacher:
            with torch.no_grad():
                batch = batch._replace(targets=self.teacher.embed_batch(batch))
        return [batch]

    def _with_noise(self, chunk: Chunk) -> Chunk:
        """Shift each input's class token, and its other tokens together, and its summary to match.

        A few hundred items show the teacher's map in a few hundred directions. Noise shows it in all.
        """
        features, summaries = dict(chunk.features), {}
        for modality, summary in chunk.summaries.items():
            tokens = features[modality]
            shift = self.recipe.noise * torch.randn_like(summary) * self.deviations[modality]
            first, second = shift[:, None].chunk(2, -1)
            if tokens.layout.leading:
                values = tokens.values + second.to(tokens.values.dtype)
                values[:, :1] = tokens.values[:, :1] + first
            else:  # The summary is a mean and a deviation, and a shift moves only the mean.
                values = tokens.values + first.to(tokens.values.dtype)
                second.zero_()
            features[modality], summaries[modality] = tokens.with_values(values), summary + shift
        return Chunk(chunk.places, features, summaries)

    def recall(self) -> float:
        media, texts, positives = embed_dataset(self.model, self.validation, self.model.spec.modality_sets[0])
        if not (media.vectors.isfinite().all() and texts.vectors.isfinite().all()):
            return torch.nan
        return rank_embeddings(media.vectors.to(self.model.device), texts.vectors, positives).mean_recall

    def prepare(self) -> None:
        super().prepare()
        fit_summary_norms(self.network.summary_norms, self.model, self.train)
        self.deviations = {
            name: summaries_of(self.model, self.train, name, self.train.sample(name, SUMMARY_SAMPLE)).std(
                0, correction=0
            )
            for name in self.model.spec.media
            if self.recipe.noise and name in self.train.summaries
        }
        if self.network.word_head:
            fit_token_norms(self.network.word_head.norms, self.model, self.train)
        else:
            unread = ["text"] if self.network.fusion else list(self.model.spec.encoders)
            self.train = self.train.without_tokens(unread)
            self.validation = self.validation.without_tokens(unread)

    def apply_cca(self) -> None:
        """Set the shortcuts that the model has from the closed form. It may then stay, as the teacher."""
        cca, _ = self.experiment.solved_cca.get(self.model.spec.embedding_dim) or self._solve_cca()
        for modality, shortcut in self.network.shortcuts.items():
            shortcut.load_state_dict(cca.shortcuts[modality].state_dict())
        if self.model.spec.start == "teacher":
            self.teacher = cca
            self.network.log_scale.fill_(math.log(self.recipe.logit_scale or 1))

    def copy_source(self) -> None:
        """A model that continues is taught by its source. A new CCA would pull it to unrelated axes."""
        super().copy_source()
        if self.continues and self.source and self.model.spec.start == "teacher":
            self.teacher = cast(Embedder, self.source.network.to(self.model.device))
            self.recipe = replace(self.recipe, teacher_weight=min(self.recipe.teacher_weight, 1.0))

    def _solve_cca(self) -> tuple[Embedder, float]:
        experiment, started = self.experiment, time.monotonic()
        spec = replace(self.model.spec, fusion="cca", start="cca", reranker=None)
        cca = RetrievalModel(spec, self.model.device, self.model.precision)
        cca.towers.update(self.model.towers)
        fit_cca(cca, experiment.dataset("train"), experiment.dataset("val"))
        distributed.broadcast(own_state(cca.network, ("summary_norms", "shortcuts")).values())
        solved = cca.network, time.monotonic() - started
        if not self.network.learning_towers:  # Then it is the same for every method and seed.
            experiment.solved_cca[spec.embedding_dim] = solved
        return solved

    def calibrate_correction(self) -> None:
        """Keep a sample of training queries, and pick how much of the hubness to take off."""
        model, train = self.model, self.train
        kept = {
            "text": KEPT_QUERIES["text"],
            **dict.fromkeys(model.spec.modality_sets, KEPT_QUERIES["media"]),
        }
        queries = {
            modality_set: self.network.embed_chunks(
                train.chunks(train.sample(modality_set, count), modality_set)
            )
            for modality_set, count in kept.items()
        }
        # Rounded as they are saved.
        model.training_queries = {
            modality_set: vectors.half().float().cpu() for modality_set, vectors in queries.items()
        }

        modality_set = model.spec.modality_sets[0]
        media, texts, positives = embed_dataset(model, self.validation, modality_set)
        media_hubness = hubness(media.vectors, model.training_queries["text"])
        text_hubness = hubness(texts.vectors, model.training_queries[modality_set])

        def recall(weight: float) -> float:
            biases = weight * media_hubness, weight * text_hubness
            return rank_embeddings(media.vectors, texts.vectors, positives, *biases).mean_recall

        weight = max(CORRECTION_WEIGHTS, key=recall)
        scoring = replace(
            model.spec.scoring, rule="corrected" if weight else "cosine", correction_weight=weight
        )
        model.spec = replace(model.spec, scoring=scoring)
