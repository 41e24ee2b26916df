"""What all the models of one run share: the data, the frozen towers, their features and the recipe."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from modalign import distributed
from modalign.datasets import Pairs
from modalign.encoders import Encoder, check_readable, load_encoder
from modalign.encoders.base import ENCODERS
from modalign.encoders.loading import (
    EncoderSpec,
    assume_version_1_layout,
    describe_encoder,
    version_1_options,
)
from modalign.errors import BadArgument, ModalignError, import_extra
from modalign.features.conversations import ConversationDataset, number_media
from modalign.features.dataset import FeatureDataset
from modalign.fusion.base import FUSIONS
from modalign.hardware import choose_device, compute_dtype
from modalign.language import LanguageModel, load_language_model
from modalign.language.model import Cuts
from modalign.models.connector import has_trainable_weights
from modalign.models.embedder import Embedder
from modalign.models.folder import CONFIG_FILE, load
from modalign.models.model import Model, build_model
from modalign.models.spec import LANGUAGE_TOWER, LanguageSpec, ModelSpec, Start
from modalign.models.writer import as_turns
from modalign.progress import note
from modalign.settings import Settings
from modalign.training.loop import seed_torch
from modalign.training.objective import OBJECTIVES
from modalign.training.recipe import Recipe, plan
from modalign.training.specs import model_spec

LLAVA_LAYER = -2  # LLaVA reads a hidden state, and so not the tower's last normalisation.


class Experiment:
    """Building one checks the data and loads the towers. The long work, encoding, waits until needed.

    `version_1` goes on with a run that format version 1 began, under that version's defaults.
    `towers` are frozen ones that another experiment has loaded already.
    """

    def __init__(
        self,
        settings: Settings,
        pairs: Pairs,
        version_1: bool = False,
        towers: Mapping[str, Any] | None = None,
    ) -> None:
        self.settings = settings
        self.pairs = pairs
        self.version_1 = version_1
        self.objective = OBJECTIVES[settings.objective]
        self.solved_cca: dict[int, tuple[Embedder, float]] = {}  # With its seconds, by embedding width.
        self._datasets: dict[str, FeatureDataset] = {}
        self.device = choose_device(settings.device)
        distributed.join_processes(self.device)
        if settings.tensorboard:
            import_extra("tensorboard", "tensorboard")
        self._check_splits()
        self._check_option_keys()

        seed_torch(self.device, 0)  # A frozen encoder with random weights is the same in every run.
        self.captions = [caption for item in pairs.split("train") for caption in item.captions]
        self.frozen_towers: dict[str, nn.Module] = dict(towers or {})
        self.encoders: dict[str, Encoder] = {}
        self.encoder_specs: dict[str, EncoderSpec] = {}
        source = self.source(settings.fusion)
        if source and not settings.token_rate:
            self.settings = settings = replace(settings, token_rate=source.spec.token_rate)
        for modality in pairs.modalities if self.objective.writes_text else (*pairs.modalities, "text"):
            self._load_encoder(modality, source.spec.encoders.get(modality) if source else None)
        if "text" in self.encoders and not version_1:
            check_readable(self.encoders["text"], self.captions, "the captions")
        self.language: LanguageSpec | None = None
        self.output_dim = settings.output_dim
        if self.objective.writes_text:
            self._load_language_model(source.spec.language if source else None)
        self.start = self._choose_start(source)
        if settings.token_rate and not any(encoder.layout.rate for encoder in self.encoders.values()):
            raise ModalignError(
                "A token rate needs an encoder whose layout has a rate, such as one for sound."
            )

    def dataset(self, split: str) -> FeatureDataset:
        if split not in self._datasets:
            kind = ConversationDataset if self.pairs.has_conversations else FeatureDataset
            dataset = kind.encode(self.pairs.split(split), self.encoders, self.device, shared=True)
            # The test split is scored from its tokens, exactly as `evaluate` would score it.
            frozen = [] if split == "test" else list(self.frozen_towers)
            self._datasets[split] = dataset.with_summaries(frozen)
        return self._datasets[split]

    def spec(self, fusion: str, tokens: int, start: Start | None = None) -> ModelSpec:
        return model_spec(self, fusion, tokens, start)

    def new_model(self, spec: ModelSpec, seed: int, dropout: float = 0.0) -> Any:
        """Towers that learn have a seed of their own, so that all methods begin with the same ones."""
        seed_torch(self.device, seed, 1)
        model = build_model(spec, self.device, self.settings.precision, dropout)
        model.towers.update(self.frozen_towers)
        seed_torch(self.device, seed, 2)
        model.load_towers()
        return model

    def recipe(self, kind: str, learning_rate: float | None = None) -> Recipe:
        train = self.pairs.split("train")
        conversations_each = max(sum(len(item.conversations) for item in train) / len(train), 1)
        distinct_captions = len(set(self.captions))
        return plan(
            kind,
            len(train),
            self.settings,
            learning_rate,
            conversations_each,
            distinct_captions,
            self.version_1,
        )

    def main_recipe(self, start: Start | None = None, learning_rate: float | None = None) -> Recipe:
        """The recipe of the objective's own stage."""
        kind: str = start or self.start
        if self.language:
            adapted = "adapters" if self.language.settings.get("lora_rank") else "caption"
            adapted = adapted if self.language.task == "caption" or self.version_1 else self.language.task
            kind = "scratch-caption" if self.settings.language_model == "scratch" else adapted
        elif kind == "random" and any(encoder.trainable for encoder in self.encoders.values()):
            kind = "tiny" if self.settings.preset == "tiny" else "scratch"
        return self.recipe(kind, learning_rate)

    def source(self, fusion: str) -> Model | None:
        """The model that `--init-from` names or, if it names a comparison, its model of this fusion."""
        if not self.settings.init_from:
            return None
        folder = Path(self.settings.init_from).expanduser()
        within = [folder / fusion / CONFIG_FILE, *sorted(folder.glob(f"*/{CONFIG_FILE}"))]
        found = next((config.parent for config in within if config.exists()), self.settings.init_from)
        return load(found, precision=self.settings.precision, device="cpu")

    @property
    def is_aligned_pair(self) -> bool:
        specs = self.encoder_specs.values()
        return all(spec.aligned for spec in specs) and len({spec.revision for spec in specs}) == 1

    @property
    def revisions(self) -> dict[str, Any]:
        towers = {modality: spec.revision for modality, spec in self.encoder_specs.items()}
        return towers | ({LANGUAGE_TOWER: self.language.settings.get("revision")} if self.language else {})

    def _load_encoder(self, modality: str, inherited: EncoderSpec | None) -> None:
        """A source's encoder keeps its options, such as its crop and its vocabulary."""
        settings = self.settings
        name, options = settings.encoder_for(modality)
        if inherited and inherited.name not in (name, str(Path(name).resolve())):
            inherited = None
        if inherited:
            options = inherited.options | options
        elif self.version_1:
            options = version_1_options(modality, name) | options
        elif (
            "llava" in (settings.fusion, *settings.methods)
            and len(settings.methods) < 2
            and modality == "image"
            and name != "scratch"
            and name not in ENCODERS
        ):
            options = {"layer": LLAVA_LAYER} | options
        encoder: Any = self.frozen_towers.get(modality) or load_encoder(
            name,
            modality,
            precision=settings.precision,
            device=self.device,
            captions=self.captions,
            **options,
        )
        square_layout = inherited.square_layout if inherited else self.version_1
        if square_layout:
            assume_version_1_layout(encoder)
        self.encoders[modality] = encoder
        self.encoder_specs[modality] = replace(
            describe_encoder(encoder, name, options), square_layout=square_layout
        )
        if not encoder.trainable:
            self.frozen_towers[modality] = encoder

    def _load_language_model(self, inherited: LanguageSpec | None) -> None:
        settings = self.settings
        keeps_vocabulary = inherited and inherited.settings["name"] == settings.language_model == "scratch"
        model = load_language_model(
            settings.language_model,
            dtype=compute_dtype(settings.precision, self.device),
            captions=self.captions,
            settings=inherited.settings if inherited and keeps_vocabulary else None,
            lora_rank=settings.lora_rank,
            lora_targets=settings.lora_targets,
            half_weights=settings.precision == "auto",
        )
        length = model.length_to_write(
            self.pairs.modalities, settings.prompt, max(settings.tokens), self.captions
        )
        self.language = LanguageSpec(
            model.settings(),
            model.embedding_scale,
            length,
            settings.prompt,
            settings.beams,
            settings.length_penalty,
            "answer"
            if self.pairs.has_conversations
            else "transcript"
            if holds_transcripts(self.pairs)
            else "caption",
        )
        self.output_dim = model.width
        if self.pairs.has_conversations:
            self.check_conversations(model, {})
        if not has_trainable_weights(model):
            self.frozen_towers[LANGUAGE_TOWER] = model.to(self.device)

    def check_conversations(self, model: LanguageModel, token_counts: Mapping[tuple[str, str], int]) -> Cuts:
        """Refuse now what the chat template or the context would refuse in training, and count cuts.

        `token_counts` is by modality and digest. A picture or sound that it lacks counts as one token.
        """
        items = self.pairs.split("train") if token_counts else self.pairs.items
        attachments, conversations = number_media(
            [each.turns for item in items for each in item.conversations]
        )
        counts = [token_counts.get((modality, media.digest), 1) for modality, media in attachments]
        return model.check_conversations(as_turns(conversations), counts)

    def _choose_start(self, source: Model | None) -> Start:
        specs, asked = self.encoder_specs, self.settings.start
        if not self.is_aligned_pair and "text" in specs and specs["text"].aligned:
            note(
                "Not every encoder is a tower of the text encoder's model, so its alignment is not the start."
            )
        if asked == "aligned" and not self.is_aligned_pair:
            raise BadArgument("start", "aligned needs the two towers of one aligned model, such as SigLIP")
        if asked:
            return asked
        if source and bool(source.spec.language) == bool(self.language):
            return source.spec.start
        if self.is_aligned_pair:
            return "aligned"
        if any(self.encoders[name].trainable and spec.revision is None for name, spec in specs.items()):
            return "random"
        return "cca" if self.version_1 else "teacher"

    def _check_splits(self) -> None:
        train = self.pairs.split("train")
        if self.pairs.has_conversations != self.objective.reads_conversations:
            holds = (
                "questions or conversations" if self.pairs.has_conversations else "captions, and no questions"
            )
            raise ModalignError(
                f"{self.pairs.name} holds {holds}, which the objective {self.settings.objective} cannot use."
            )
        if self.pairs.has_conversations and self.settings.prompt is not None:
            raise BadArgument(
                "prompt", "is for captions. A conversation brings its own, such as a system turn"
            )
        if not self.pairs.modalities:
            raise ModalignError(f"{self.pairs.name} has no picture or sound to connect.")
        if len(train) < 2 or not self.pairs.split("val"):
            raise ModalignError(
                " ".join(
                    [
                        f"Training needs two training items and one to validate on; got {self.pairs}.",
                        *self.pairs.notes,
                    ]
                )
            )
        if absent := set(self.pairs.modalities) - {modality for item in train for modality in item.media}:
            raise ModalignError(f"No training item has {' or '.join(sorted(absent))}, but others do.")
        if not self.objective.writes_text and len({c for item in train for c in item.captions}) < 2:
            raise ModalignError(
                "All training items have the same caption, so there is nothing to tell apart."
            )

    def _check_option_keys(self) -> None:
        """Options under a misspelt key would go unused without a word."""
        modalities = sorted({"text", "image", "audio", *self.pairs.modalities})
        keyed = {"encoders": modalities, "encoder_options": modalities, "fusion_options": FUSIONS.names()}
        for setting, known in keyed.items():
            if unknown := sorted(getattr(self.settings, setting).keys() - set(known)):
                raise BadArgument(setting, f"names {unknown[0]!r}, which is none of: {', '.join(known)}")


def holds_transcripts(pairs: Pairs) -> bool:
    return pairs.modalities == ("audio",) and "transcri" in (pairs.caption_column or "").lower()
