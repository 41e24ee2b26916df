"""What all the models of one run share: the data, the frozen towers and their features."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from modalign import distributed
from modalign.datasets import Pairs
from modalign.encoders import load_encoder
from modalign.encoders.loading import describe_encoder
from modalign.errors import ModalignError, import_extra
from modalign.fusion.base import FUSIONS
from modalign.hardware import choose_device, compute_dtype
from modalign.language import load_language_model
from modalign.models.model import LANGUAGE_TOWER, Model
from modalign.models.spec import LanguageSpec, ModelSpec
from modalign.settings import Settings, flag
from modalign.training.corpus import Corpus
from modalign.training.recipe import Recipe, plan
from modalign.training.seeding import seed_torch
from modalign.training.specs import choose_start, model_spec


class Workbench:
    """Building one checks the data and loads the towers. The long work, encoding, waits until needed."""

    def __init__(self, settings: Settings, pairs: Pairs) -> None:
        self.settings = settings
        self.pairs = pairs
        self.solved_cca: tuple[dict[str, Tensor], float] | None = None
        self._corpora: dict[str, Corpus] = {}
        self.device = choose_device(settings.device)
        distributed.join_processes(self.device)
        if settings.tensorboard:
            import_extra("tensorboard", "tensorboard")
        self._check_splits()
        self._check_option_keys()
        captions = [caption for item in pairs.split("train") for caption in item.captions]
        captioning = settings.objective == "caption"

        seed_torch(self.device, 0)  # A frozen encoder with random weights is the same in every run.
        self.encoders, self.encoder_specs = {}, {}
        for modality in pairs.modalities if captioning else (*pairs.modalities, "text"):
            name, options = settings.encoder_for(modality)
            self.encoders[modality] = load_encoder(
                name, modality, precision=settings.precision, device=self.device, captions=captions, **options
            )
            self.encoder_specs[modality] = describe_encoder(self.encoders[modality], name, options)
        self.start = choose_start(settings, self.encoders, self.encoder_specs)
        self.language_model, self.language_spec = None, None
        if captioning:
            dtype = compute_dtype(settings.precision, self.device)
            model = load_language_model(settings.language_model, dtype=dtype, captions=captions)
            length = model.length_to_write(pairs.modalities, settings.prompt, max(settings.tokens), captions)
            self.language_model = model.to(self.device)
            self.language_spec = LanguageSpec(
                model.settings(), model.embedding_scale, length, settings.prompt
            )

    def _check_splits(self) -> None:
        train = self.pairs.split("train")
        if len(train) < 2 or not self.pairs.split("val"):
            raise ModalignError(
                f"Training needs two training items and one to validate on; got {self.pairs}."
            )
        if absent := set(self.pairs.modalities) - {modality for item in train for modality in item.media}:
            raise ModalignError(f"No training item has {' or '.join(sorted(absent))}, but others do.")
        if self.settings.objective == "retrieval" and len({c for item in train for c in item.captions}) < 2:
            raise ModalignError(
                "All training items have the same caption, so there is nothing to tell apart."
            )

    def _check_option_keys(self) -> None:
        """Options under a misspelt key would go unused without a word."""
        modalities = sorted({"text", "image", "audio", *self.pairs.modalities})
        keyed = {"encoders": modalities, "encoder_options": modalities, "fusion_options": FUSIONS.names()}
        for setting, known in keyed.items():
            if unknown := sorted(getattr(self.settings, setting).keys() - set(known)):
                raise ModalignError(
                    f"{flag(setting)} names {unknown[0]!r}, which is none of: {', '.join(known)}."
                )

    @property
    def revisions(self) -> dict[str, Any]:
        towers = {modality: spec.revision for modality, spec in self.encoder_specs.items()}
        if self.language_model:
            towers[LANGUAGE_TOWER] = self.language_model.settings().get("revision")
        return towers

    @property
    def frozen_towers(self) -> dict[str, nn.Module]:
        towers = {**self.encoders, **({LANGUAGE_TOWER: self.language_model} if self.language_model else {})}
        return {name: tower for name, tower in towers.items() if not tower.trainable}

    def spec(self, fusion: str, tokens: int) -> ModelSpec:
        settings = self.settings
        if self.language_model:
            settings = replace(settings, output_dim=self.language_model.width)
        return model_spec(settings, self.encoder_specs, self.start, self.language_spec, fusion, tokens)

    def recipe(self, learning_rate: float | None = None) -> Recipe:
        kind: str = self.start
        if self.language_model:
            kind = "scratch-caption" if self.language_model.trainable else "caption"
        elif self.start == "random" and len(self.frozen_towers) < len(self.encoders):
            kind = "tiny" if self.settings.preset == "tiny" else "scratch"
        return plan(kind, len(self.pairs.split("train")), self.settings, learning_rate)

    def new_model(self, spec: ModelSpec, seed: int, dropout: float = 0.0) -> Model:
        """Trainable towers have a seed of their own, so that all methods start with the same ones."""
        seed_torch(self.device, seed, 1)
        model = Model(spec, self.device, self.settings.precision, dropout)
        model.towers.update(self.frozen_towers)
        seed_torch(self.device, seed, 2)
        model.load_towers()
        return model

    def corpus(self, split: str) -> Corpus:
        if split not in self._corpora:
            corpus = Corpus.encode(self.pairs.split(split), self.encoders, shared=True).resident_on(
                self.device
            )
            # The test split is scored from its tokens, exactly as `evaluate` would score it.
            self._corpora[split] = (
                corpus if split == "test" else corpus.with_summaries(self.encoders, self.device)
            )
        return self._corpora[split]
