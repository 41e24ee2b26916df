"""A tiny decoder with random weights, for generated scenes and tests."""

from typing import Any

from tokenizers import Tokenizer

from modalign.encoders.text import END, PAD, START
from modalign.language.model import LanguageModel

SCRATCH = "scratch"
VOCABULARY_SIZE = 2_000
WIDTH = 64
LAYERS = 2
HEADS = 4
CONTEXT_TOKENS = 2_048
WEIGHT_SCALE = 0.05


def scratch_language_model(subwords: Tokenizer) -> LanguageModel:
    """A trainable float32 Llama over this tokenizer's vocabulary."""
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
        hidden_size=WIDTH,
        intermediate_size=3 * WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        max_position_embeddings=CONTEXT_TOKENS,
        initializer_range=WEIGHT_SCALE,
        tie_word_embeddings=False,  # safetensors refuses shared tensors
        attn_implementation="eager",
    )
    # The nominal scale, not a measured one, so that it is the same after training and reloading.
    return LanguageModel(
        LlamaForCausalLM(config), tokenizer, settings, embedding_scale=WEIGHT_SCALE, trainable=True
    )
