"""What a model's `config.json` says: all that is needed to build it, apart from weights."""

from dataclasses import dataclass, field
from typing import Any, Literal

from modalign.encoders.loading import EncoderSpec
from modalign.features.dataset import JOINT

LANGUAGE_TOWER = "language"
STRATEGIES = ("converter", "perceiver")

Start = Literal["teacher", "cca", "aligned", "random"]
Task = Literal["caption", "transcript", "answer"]
RerankerKind = Literal["late-interaction", "matching"]
Rule = Literal["cosine", "corrected", "reranked"]

# Methods with no fusion, and what they are.
CLOSED_FORM: dict[str, Start] = {"cca": "cca", "zero-shot": "aligned"}


@dataclass(frozen=True)
class LanguageSpec:
    """`settings` go to `load_language_model`; the fused tokens take on `embedding_scale`."""

    settings: dict[str, Any]
    embedding_scale: float
    max_new_tokens: int
    prompt: str | None = None
    beams: int = 1
    length_penalty: float = 1.0
    task: Task = "caption"


@dataclass(frozen=True)
class Scoring:
    """Choices made on the validation split."""

    rule: Rule = "cosine"
    correction_weight: float = 0.0
    rerank_weight: float = 0.0


@dataclass(frozen=True)
class ModelSpec:
    """A model captions if it has `language`, and retrieves if it has none.

    With a `token_rate`, sound gives that many tokens a second, `num_tokens` from each window.
    `word_dim` is the width of the head that reads a caption word by word; with 0 there is none.
    """

    encoders: dict[str, EncoderSpec]
    fusion: str
    start: Start
    embedding_dim: int
    output_dim: int = 0
    num_tokens: int | None = None
    token_rate: float = 0.0
    word_dim: int = 0
    fusion_options: dict[str, Any] = field(default_factory=dict)
    language: LanguageSpec | None = None
    reranker: RerankerKind | None = None
    scoring: Scoring = Scoring()

    def __post_init__(self) -> None:
        if not self.media or ("text" in self.encoders) == bool(self.language):
            raise ValueError(
                "encoders must name a modality to embed, and text unless there is a language model"
            )

    @property
    def media(self) -> tuple[str, ...]:
        return tuple(modality for modality in self.encoders if modality != "text")

    @property
    def media_dims(self) -> dict[str, int]:
        return {modality: self.encoders[modality].width for modality in self.media}

    @property
    def transcribes_in_order(self) -> bool:
        return bool(self.token_rate and self.language and self.language.task == "transcript")

    @property
    def modality_sets(self) -> tuple[str, ...]:
        """The sets of modalities that are trained and scored: all of them fused, then each alone."""
        return (JOINT, *self.media) if len(self.media) > 1 else self.media
