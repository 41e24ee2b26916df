"""What every objective is: a list of stages for one model. The stages that all of them share are here."""

from __future__ import annotations  # Or `inspect.signature` fails on names that only mypy imports.

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import nn

from modalign.errors import ModalignError
from modalign.features.dataset import Chunk, FeatureDataset, in_order
from modalign.fusion import Standardise
from modalign.models.connector import has_trainable_weights
from modalign.models.model import Model
from modalign.models.weights import load_own_state, own_state
from modalign.registry import Registry
from modalign.training.loop import ClosedForm, Stage
from modalign.training.recipe import Recipe
from modalign.training.tempo import at_random_tempo

if TYPE_CHECKING:
    from modalign.training.experiment import Experiment

SUMMARY_SAMPLE = 8192
TOKEN_SAMPLE = 2**16


class Objective:
    """A subclass says which network it trains, by `writes_text`, and writes `stages`.

    `source` is the model that `--init-from` names, if any.
    """

    writes_text: ClassVar[bool]
    reads_conversations: ClassVar[bool] = False
    defaults: ClassVar[dict[str, Any]] = {}  # Settings that differ from the usual ones.

    def __init__(
        self, experiment: Experiment, model: Any, recipe: Recipe, seed: int = 0, source: Model | None = None
    ) -> None:
        self.experiment = experiment
        self.model = model
        self.network = model.network
        self.recipe = recipe
        self.seed = seed
        self.source = source
        self.train: FeatureDataset = experiment.dataset("train")
        self.validation: FeatureDataset = experiment.dataset("val")

    def stages(self) -> Iterator[Stage | ClosedForm]:
        """The loop runs each stage before it asks for the next."""
        raise NotImplementedError

    @property
    def continues(self) -> bool:
        """Whether there is a source of the same kind, so that step 0 is that very model."""
        return type(self.source) is type(self.model)

    def modality_set_at(self, step: int) -> str:
        """All modalities together at even steps, and each alone in turn at odd ones."""
        media = self.model.spec.media
        return media[step // 2 % len(media)] if step % 2 else self.model.spec.modality_sets[0]

    def varied(self, chunk: Chunk, step: int) -> Chunk:
        """A training batch, changed in ways that leave its text true."""
        return at_random_tempo(chunk, self.seed, step) if self.model.spec.transcribes_in_order else chunk

    def prepare(self) -> None:
        """Standardise the fusion's input, and do its fixed pooling once for all steps."""
        if not self.network.fusion:
            return
        fit_token_norms(self.network.token_norms, self.model, self.train)
        if not self.model.spec.token_rate:
            self.train = self.train.condensed(self.network.fusion.condense)
            self.validation = self.validation.condensed(self.network.fusion.condense)

    def copy_source(self) -> None:
        """Take all weights of a source of the same kind, or else its fusion and its media encoders."""
        assert self.source is not None
        if self.continues:
            self.source.load_towers()
        if self.source.spec.fusion != self.model.spec.fusion:  # The blind control.
            parts = ["prefix_norm"]
        elif self.continues:
            parts = sorted(
                {name.partition(".")[0] for name in own_state(self.network)} - {"towers", "reranker"}
            )
        else:
            parts = ["fusion", "token_norms"]
        load_own_state(self.network, own_state(self.source.network, parts), self.source.folder, parts)
        for name in self.model.towers if self.continues else self.model.spec.media:
            learned = own_state(self.source.towers[name] if self.continues else self.source.encoder(name))
            state = own_state(self.model.towers[name])
            if lost := sorted(learned.keys() - state.keys()):
                raise ModalignError(
                    f"Cannot start from {self.source.folder}: this run has no place for its trained "
                    f"{name} weights, such as {lost[0]}. Train at least the layers that it did."
                )
            load_own_state(self.model.towers[name], state | learned, self.source.folder)


OBJECTIVES: Registry[Objective] = Registry("objective", "modalign.objectives")
register_objective = OBJECTIVES.register


def fit_token_norms(norms: nn.ModuleDict, model: Model, dataset: FeatureDataset) -> None:
    for modality, norm in _norms_to_fit(norms, model):
        mean_length = float(dataset.features[modality].lengths.float().mean())
        members = dataset.sample(modality, max(round(TOKEN_SAMPLE / mean_length), 32))
        batches = (
            model.network.encode(chunk)[modality].tokens for chunk in dataset.chunks(members, modality)
        )
        norm.fit(torch.cat([values[mask] for values, mask in batches]))


def fit_summary_norms(norms: nn.ModuleDict, model: Model, dataset: FeatureDataset) -> None:
    for modality, norm in _norms_to_fit(norms, model):
        norm.fit(summaries_of(model, dataset, modality, dataset.sample(modality, SUMMARY_SAMPLE)))


def summaries_of(model: Model, dataset: FeatureDataset, modality: str, members: torch.Tensor) -> torch.Tensor:
    """[members, 2D]."""
    chunks = dataset.without_tokens([modality]).chunks(members, modality)
    return in_order(lambda chunk: model.network.encode(chunk)[modality].summary, chunks)


def _norms_to_fit(norms: nn.ModuleDict, model: Model) -> list[tuple[str, Standardise]]:
    """An encoder that trains from random weights soon outgrows any statistics, so it gets none."""
    return [
        (modality, norm)
        for modality, norm in norms.items()
        if isinstance(norm, Standardise)
        and (model.spec.start != "random" or not has_trainable_weights(model.encoder(modality)))
    ]
