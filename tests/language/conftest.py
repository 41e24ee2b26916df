import functools

import pytest
import torch
import transformers

from modalign.encoders.text import END, PAD, START, train_tokenizer
from modalign.encoders.tokens import Tokens
from modalign.language import load_language_model

CAPTIONS = [
    ["a dog runs on the grass", "a dog runs", "a dog runs", "the brown dog is wet"],
    ["two men sit"],
    ["a girl in red", ""],
    ["a girl in red", "two girls on a swing near the old house"],
    ["a cat"],
]
LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
ARCHITECTURES = {
    "llama": ("llama", LLAMA),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64, "initializer_range": 0.2}),
    "t5": ("t5", {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 1, "decoder_start_token_id": PAD}),
    "alibi": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2}),
    "capped": ("gemma2", {**LLAMA, "head_dim": 8, "final_logit_softcapping": 2.0}),
    # The window is wider than the probe and narrower than the longest caption's row.
    "windowed": ("mistral", {**LLAMA, "sliding_window": 16}),
    "biased": ("qwen2", {**LLAMA, "tie_word_embeddings": True}),
    "qk-normed": ("qwen3", {**LLAMA, "head_dim": 16}),
    "convolutional": ("lfm2", {**LLAMA, "layer_types": ["conv", "full_attention"]}),
}


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture
def captions():
    return CAPTIONS


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """Save a random model of a transformers type with a small tokenizer, and give its folder."""
    subwords = train_tokenizer([text for item in CAPTIONS for text in item] * 2, 320)

    def save(model_type, sizes, chat_template=None, added_tokens=()):
        torch.manual_seed(0)
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=subwords,
            bos_token=subwords.id_to_token(START),
            eos_token=subwords.id_to_token(END),
            chat_template=chat_template,
        )
        tokenizer.add_tokens(list(added_tokens))
        ids = {"pad_token_id": PAD, "bos_token_id": START, "eos_token_id": END}
        config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **{**ids, **sizes})
        auto_class = (
            transformers.AutoModelForSeq2SeqLM
            if config.is_encoder_decoder
            else transformers.AutoModelForCausalLM
        )
        model = auto_class.from_config(config)
        for weight in model.parameters():
            if weight.ndim == 1:  # Norms begin as ones and biases as zeros, which would hide their loss.
                weight.data += 0.2 * torch.randn_like(weight)
        # Settings that `generate` must not inherit.
        model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=3.0)
        folder = tmp_path_factory.mktemp(model_type)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return str(folder)

    return save


@pytest.fixture(scope="session")
def language_model(tiny_checkpoint):
    """Load a tiny random model by its key in ARCHITECTURES, once."""

    @functools.cache
    def load(kind, dtype=torch.float32):
        if kind == "scratch":
            torch.manual_seed(0)
            return load_language_model("scratch", captions=[text for item in CAPTIONS for text in item])
        return load_language_model(tiny_checkpoint(*ARCHITECTURES[kind]), dtype=dtype)

    return load


@pytest.fixture
def adapted_model(language_model):
    """Load a tiny model anew with adapters, which are random unless `trained` is false."""

    def load(kind, dtype=torch.float32, trained=True, **lora):
        name = language_model(kind).settings()["name"]
        torch.manual_seed(0)
        model = load_language_model(name, dtype=dtype, **{"lora_rank": 4, **lora})
        for name, weight in model.named_parameters():
            if trained and "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.1)
        return model

    return load


@pytest.fixture
def ragged_prefix():
    """A prefix for CAPTIONS with a full row, a hole and empty rows; its padding is NaN."""

    def make(model):
        mask = torch.tensor([[1, 1, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]]).bool()
        values = torch.randn(*mask.shape, model.width) * model.embedding_scale
        values = values.masked_fill(~mask[..., None], torch.nan).to(model.model.device)
        return Tokens(values.requires_grad_(), mask.to(values.device))

    return make
