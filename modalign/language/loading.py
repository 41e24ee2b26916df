"""Build a language model from its name, or from saved settings."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tokenizers import Tokenizer

from modalign.encoders.hub import Checkpoint
from modalign.encoders.text import train_tokenizer
from modalign.errors import ModalignError
from modalign.kernels import accelerate
from modalign.language.adapters import check_adapter_settings
from modalign.language.model import LanguageModel
from modalign.language.scratch import SCRATCH, VOCABULARY_SIZE, scratch_language_model

WORDS_PER_CHUNK = 4_096
NO_ADAPTERS = {"lora_rank": 0, "lora_targets": "attention", "lora_dropout": 0.0}


def load_language_model(
    name: str,
    *,
    revision: str | None = None,
    dtype: torch.dtype = torch.float32,
    captions: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    lora_rank: int = 0,
    lora_targets: str = "attention",
    lora_dropout: float = 0.0,
) -> LanguageModel:
    """Load a frozen model by Hugging Face id or folder, with weights in `dtype`, or make "scratch".

    A `lora_rank` above 0 adds adapters, on the "attention" layers or on "all-linear" ones.
    "scratch" is trainable, always float32, has no adapters, and learns its tokenizer from `captions`.
    `settings`, from `LanguageModel.settings()`, take the place of every argument but `dtype`.
    """
    lora = {"lora_rank": lora_rank, "lora_targets": lora_targets, "lora_dropout": lora_dropout}
    if settings is not None:
        name, revision = settings.get("name", name), settings.get("revision")
        if not isinstance(name, str) or not isinstance(revision, str | None):
            raise ModalignError(
                "The saved language model settings are damaged: name and revision must be text."
            )
        lora = {key: settings.get(key, default) for key, default in NO_ADAPTERS.items()}
    check_adapter_settings(*lora.values())
    if name != SCRATCH:
        return _pretrained(Checkpoint(name, revision), dtype, lora if lora["lora_rank"] else {})
    if settings is not None:
        return scratch_language_model(_saved_tokenizer(settings))
    if not captions:
        raise ModalignError('The "scratch" language model needs captions to learn its vocabulary from.')
    return scratch_language_model(train_tokenizer(captions, VOCABULARY_SIZE))


def _saved_tokenizer(settings: Mapping[str, Any]) -> Tokenizer:
    try:
        return Tokenizer.from_str(settings["tokenizer"])
    except Exception as error:  # tokenizers raises nothing more specific
        raise ModalignError(f"The saved language model settings hold no usable tokenizer: {error}") from error


def _pretrained(checkpoint: Checkpoint, dtype: torch.dtype, lora: dict[str, Any]) -> LanguageModel:
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    auto_class = AutoModelForSeq2SeqLM if checkpoint.config().is_encoder_decoder else AutoModelForCausalLM
    # Captions are short, and on a CPU the fused kernel takes four times as long in bfloat16.
    model = checkpoint.model(auto_class, dtype, attn_implementation="eager").requires_grad_(False)
    accelerate(model)
    settings = {"name": checkpoint.name, "revision": checkpoint.revision, **lora}
    return LanguageModel(
        model, checkpoint.tokenizer(), settings, embedding_scale=_embedding_scale(model), trainable=False
    )


def _embedding_scale(model: Any) -> float:
    # Through the layer and not from its weight, because some layers scale what they look up.
    embedding = model.get_input_embeddings()
    chunks = torch.arange(embedding.num_embeddings).split(WORDS_PER_CHUNK)
    squares = sum(embedding(words).float().square().sum().item() for words in chunks)
    return math.sqrt(squares / embedding.weight.numel())
