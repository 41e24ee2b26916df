"""One definition of every setting, for flags, YAML files and keyword arguments alike."""

import math
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

from modalign.datasets.options import ReadOptions
from modalign.errors import BadArgument, ModalignError
from modalign.validation import validate

Config = str | Path | dict[str, Any] | None  # A YAML file, or what `read_config` has read from one.

ABOVE_ZERO = (
    "seeds",
    "tokens",
    "beams",
    "output_dim",
    "embedding_dim",
    "epochs",
    "batch_size",
    "learning_rate",
    "patience",
)
AT_LEAST_ZERO = ("seed", "tune_layers", "lora_rank", "token_rate", "dropout", "consensus")
MAX_LENGTH_PENALTY = 20

SMALL_STACK = {"width": 128, "layers": 3, "norm_first": True}
TINY_STACK = {"width": 64, "layers": 2, "norm_first": True, "dropout": 0.0}

PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "accurate": {
        "image_encoder": "facebook/dinov2-base",
        "text_encoder": "sentence-transformers/all-mpnet-base-v2",
        "audio_encoder": "openai/whisper-base",
    },
    "best": {
        "image_encoder": "google/siglip2-base-patch16-224",
        "text_encoder": "google/siglip2-base-patch16-224",
        "audio_encoder": "openai/whisper-base",
    },
    "tiny": {
        **dict.fromkeys(("image_encoder", "text_encoder", "audio_encoder", "language_model"), "scratch"),
        "tokens": (4,),
        "output_dim": 64,
        "embedding_dim": 64,
    },
}


@dataclass(frozen=True)
class Settings(ReadOptions):
    """How to train and compare.

    Args:
        data: A caption file or its folder; or the synthetic `scenes`, `scenes-binding`, `scenes-joint` or
            `scenes-questions`.
        out: The folder to write to. The same command on the same folder resumes.
        preset: `fast` (default): small frozen encoders. `accurate`: larger ones.
            `best`: an already aligned pair. `tiny` (default for the scenes): our own, from random weights.
        objective: `retrieval`, `caption`, `answer` or a registered name. By default `answer` for questions or
            conversations, and otherwise `retrieval`.
        fusion: For `train`: converter, perceiver, converter-linear, llava, pool, cca or a registered name.
        methods: For `compare`: the fusions to compare. By default, both strategies and the controls.
        baseline: For `compare`: a model to score untrained on the same split: an aligned pair such as
            SigLIP or, for transcripts, a speech recogniser such as Whisper.
        seeds: For `compare`: how many seeds to train each method with.
        seed: The (first) random seed.
        tokens: How many tokens the fusion gives. `compare` sweeps over a list such as 1,4,16,64.
        token_rate: For sound, tokens a second in place of a fixed number. By default 10 for transcripts.
        image_encoder: `scratch`, a registered name, a Hugging Face id or a folder.
        text_encoder: As for the image encoder.
        audio_encoder: As for the image encoder.
        encoders: The encoder for each modality of your own, such as {"sensor": "my-encoder"}.
        encoder_options: Constructor arguments by modality, such as {"image": {"patch_size": 8}}.
        fusion_options: Constructor arguments by fusion, such as {"perceiver": {"layers": 3}}.
        tune_layers: Train this many last layers of a pretrained picture encoder.
        language_model: The model that writes: an id, a folder or `scratch`.
        lora_rank: The rank of the adapters on the language model. 0 leaves it frozen.
        lora_targets: The layers to adapt: `all-linear` or `attention`.
        word_warm_up: First train the fusion to point at the embeddings of the captions' words.
        consensus: How much training favours captions that agree with their item's others; 0 is not at all.
        prompt: Text for the language model, with a placeholder such as <image> for each modality.
        beams: The beam width that the model writes with; 1 is greedy.
        length_penalty: A beam's log-probability is divided by its length to this power.
        init_from: A trained model to continue from, or whose fusion to take; for `compare`, a comparison.
        start: How a retrieval model begins: `aligned`, `teacher`, `cca` or `random`. By default, the
            first of these that the encoders allow.
        rerank: Also train a token-level head that re-orders the top candidates.
        output_dim: The width of fused tokens in retrieval. For captions it is the language model's.
        embedding_dim: The width of embeddings. An aligned pair keeps its own.
        epochs: Passes over the training items. By default it follows the size of the data.
        batch_size: Items in a step, each with all of its captions, over all processes.
        learning_rate: The peak rate. Given several, each method keeps its best on validation.
        dropout: The share of frozen features' channels that is dropped in training.
        patience: Stop after this many validations with no gain. The best one is kept in any case.
        precision: `auto`, `float32` or `bfloat16`.
        device: `auto`, `cpu`, `cuda`, or another torch device.
        tensorboard: Also log the metrics for TensorBoard.
    """

    data: str = "scenes-binding"
    out: str | None = None
    preset: Literal["fast", "accurate", "best", "tiny"] = "fast"
    objective: str = "retrieval"
    fusion: str = "perceiver"
    methods: tuple[str, ...] = ()
    baseline: str | None = None
    seeds: int = 3
    seed: int = 0
    tokens: tuple[int, ...] = (16,)
    token_rate: float = 0.0
    image_encoder: str = "facebook/dinov2-small"
    text_encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    audio_encoder: str = "openai/whisper-tiny"
    encoders: dict[str, str] = field(default_factory=dict)
    encoder_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    fusion_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    tune_layers: int = 0
    language_model: str = "HuggingFaceTB/SmolLM2-135M"
    lora_rank: int = 16
    lora_targets: Literal["attention", "all-linear"] = "all-linear"
    word_warm_up: bool = True
    consensus: float = 3.0
    prompt: str | None = None
    beams: int = 3
    length_penalty: float = 0.5
    init_from: str | None = None
    start: Literal["aligned", "teacher", "cca", "random"] | None = None
    rerank: bool = False
    output_dim: int = 576
    embedding_dim: int = 256
    epochs: float | None = None
    batch_size: int | None = None
    learning_rate: tuple[float, ...] = ()
    dropout: float | None = None
    patience: int | None = None
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    device: str = "auto"
    tensorboard: bool = False

    def check_ranges(self) -> None:
        for name in ABOVE_ZERO + AT_LEAST_ZERO:
            value = getattr(self, name)
            numbers = (value or (0,)) if name == "tokens" else value if isinstance(value, tuple) else (value,)
            for number in (number for number in numbers if number is not None):
                if not 0 <= number < math.inf or (number == 0 and name in ABOVE_ZERO):
                    raise BadArgument(name, "must be above 0" if name in ABOVE_ZERO else "must be at least 0")
        if (self.dropout or 0) >= 1:
            raise BadArgument("dropout", "must be below 1")
        if not abs(self.length_penalty) <= MAX_LENGTH_PENALTY:
            raise BadArgument("length_penalty", f"must be within ±{MAX_LENGTH_PENALTY}")

    @property
    def read_options(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(ReadOptions)}

    def encoder_for(self, modality: str) -> tuple[str, dict[str, Any]]:
        """The name of the modality's encoder, and its options."""
        name = self.encoders.get(modality) or getattr(self, f"{modality}_encoder", None)
        if not name:
            raise BadArgument(
                "encoders", f"must name the encoder for {modality!r}, as in {{{modality!r}: NAME}}"
            )
        options: dict[str, Any] = {}
        if name == "scratch":
            options = dict(TINY_STACK if self.preset == "tiny" else SMALL_STACK)
            if modality == "image":
                options |= {"image_size": 32 if self.preset == "tiny" else 64, "patch_size": 8}
        if modality == "image" and self.tune_layers:
            options["tune_layers"] = self.tune_layers
        own = self.encoder_options.get(modality, {})
        if taken := sorted(own.keys() & {"name", "modality", "precision", "device", "captions"}):
            raise BadArgument("encoder_options", f"cannot set {taken[0]}, which the whole run decides")
        return name, options | own


def resolve_settings(config: Config = None, **given: Any) -> Settings:
    """Keyword arguments and flags override the config file, which overrides the preset."""
    from modalign.datasets.scenes import names_task  # Here, so that --help does not wait for Pillow.

    values = {**read_config(config), **given}
    known = {setting.name: setting for setting in fields(Settings)}
    for name, value in values.items():
        if name not in known:
            guess = "".join(f" Did you mean {match}?" for match in get_close_matches(name, known, 1))
            raise ModalignError(f"There is no setting named {name!r}.{guess}")
        if isinstance(value, Path):
            values[name] = str(value)
        elif isinstance(known[name].default, tuple) and not isinstance(value, list | tuple):
            values[name] = [part.strip() for part in str(value).split(",")]
    generated = names_task(values.get("data", Settings.data))
    preset = values.setdefault("preset", "tiny" if generated else "fast")
    settings = validate(Settings, {**PRESETS.get(str(preset), {}), **values}, "Bad setting")
    settings.check_ranges()
    return settings


def read_config(path: Config) -> dict[str, Any]:
    if isinstance(path, dict):
        return path
    if not path:
        return {}
    import yaml

    try:
        content = yaml.safe_load(Path(path).read_bytes()) or {}
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise ModalignError(f"Cannot read the config file {path}: {error}") from error
    if not isinstance(content, dict):
        raise ModalignError(f"{path} must hold `name: value` lines, such as `epochs: 5`.")
    return {str(name).replace("-", "_"): value for name, value in content.items()}
