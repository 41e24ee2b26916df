"""Build a language model from its name, or from saved settings."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tokenizers import Tokenizer

from modalign.encoders.hub import Checkpoint, LoadedCheckpoint
from modalign.encoders.text import END, PAD, START, train_tokenizer
from modalign.errors import ModalignError
from modalign.kernels import accelerate
from modalign.language.adapters import check_adapter_settings
from modalign.language.model import LanguageModel
from modalign.language.probes import check_generation, input_scale

SCRATCH = "scratch"
SCRATCH_VOCABULARY_SIZE = 2_000
SCRATCH_WEIGHT_SCALE = 0.05
SCRATCH_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 2_048,
}
WORDS_PER_CHUNK = 4_096
NO_ADAPTERS = {"lora_rank": 0, "lora_targets": "attention", "lora_dropout": 0.0}


def load_language_model(
    name: Any,
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    dtype: torch.dtype = torch.float32,
    captions: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    lora_rank: int = 0,
    lora_targets: str = "attention",
    lora_dropout: float = 0.0,
    half_weights: bool = False,
) -> LanguageModel:
    """Load a frozen model by Hugging Face id or folder, with weights in `dtype`, or make "scratch".

    A transformers model that is loaded already is copied, and may bring its `tokenizer`.
    A `lora_rank` above 0 adds adapters, on the "attention" layers or on "all-linear" ones.
    "scratch" is trainable, always float32, has no adapters, and learns its tokenizer from `captions`.
    With `half_weights`, a float32 Llama on an x86 CPU writes from a float16 copy of its weights.
    `settings`, from `LanguageModel.settings()`, take the place of every argument but that and `dtype`.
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
        checkpoint = (
            LoadedCheckpoint(name, tokenizer)
            if isinstance(name, torch.nn.Module)
            else Checkpoint(name, revision)
        )
        return _pretrained(checkpoint, dtype, lora if lora["lora_rank"] else {}, settings, half_weights)
    if settings is not None:
        return _scratch(_saved_tokenizer(settings))
    if not captions:
        raise ModalignError('The "scratch" language model needs captions to learn its vocabulary from.')
    return _scratch(train_tokenizer(captions, SCRATCH_VOCABULARY_SIZE))


def _saved_tokenizer(settings: Mapping[str, Any]) -> Tokenizer:
    try:
        return Tokenizer.from_str(settings["tokenizer"])
    except Exception as error:  # tokenizers raises nothing more specific
        raise ModalignError(f"The saved language model settings hold no usable tokenizer: {error}") from error


def _scratch(subwords: Tokenizer) -> LanguageModel:
    """A tiny trainable float32 Llama over this tokenizer's vocabulary, for synthetic scenes and tests."""
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    settings: dict[str, Any] = {"name": SCRATCH, "tokenizer": subwords.to_str()}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=subwords,
        pad_token=subwords.id_to_token(PAD),
        bos_token=subwords.id_to_token(START),
        eos_token=subwords.id_to_token(END),
    )
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        **SCRATCH_SIZES,
        initializer_range=SCRATCH_WEIGHT_SCALE,
        tie_word_embeddings=False,  # safetensors refuses shared tensors
        attn_implementation="eager",
    )
    # The nominal scale, not a measured one, so that it is the same after training and reloading.
    return LanguageModel(
        LlamaForCausalLM(config), tokenizer, settings, embedding_scale=SCRATCH_WEIGHT_SCALE, trainable=True
    )


def _pretrained(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    lora: dict[str, Any],
    saved: Mapping[str, Any] | None,
    half_weights: bool,
) -> LanguageModel:
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    encoder_decoder = checkpoint.config().is_encoder_decoder
    auto_class = AutoModelForSeq2SeqLM if encoder_decoder else AutoModelForCausalLM
    # Captions are short, and on a CPU the fused kernel takes four times as long in bfloat16.
    model = checkpoint.model(auto_class, dtype, attn_implementation="eager").requires_grad_(False)
    tokenizer = checkpoint.tokenizer()
    if saved is None:
        has_template = tokenizer.chat_template and not encoder_decoder
        conventions = {
            "input_scale": input_scale(model, tokenizer, checkpoint.name),
            "chat_template": tokenizer.get_chat_template() if has_template else None,
        }
    else:  # A stored model reads its inputs as it did in training.
        conventions = {key: saved.get(key) for key in ("input_scale", "chat_template", "stock_search")}
    scale, template = conventions["input_scale"], conventions["chat_template"]
    if not isinstance(scale, int | float | None) or not isinstance(template, str | None):
        raise ModalignError("The saved language model settings have a damaged input_scale or chat_template.")
    accelerate(model)
    settings = {"name": checkpoint.name, "revision": checkpoint.revision, **lora}
    settings |= {key: value for key, value in conventions.items() if value}
    embedding_scale = _embedding_scale(model) * (scale or 1)
    loaded = LanguageModel(
        model,
        tokenizer,
        settings,
        embedding_scale=embedding_scale,
        trainable=False,
        half_weights=half_weights,
    )
    if saved is None:
        check_generation(model, checkpoint.name)
    return loaded


def _embedding_scale(model: Any) -> float:
    # Through the layer and not from its weight, because some layers scale what they look up.
    embedding = model.get_input_embeddings()
    chunks = torch.arange(embedding.num_embeddings).split(WORDS_PER_CHUNK)
    squares = sum(embedding(words).float().square().sum().item() for words in chunks)
    return math.sqrt(squares / embedding.weight.numel())
