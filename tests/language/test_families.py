"""Each family of models works and matches transformers, or is refused by name when it is loaded."""

import pytest
import torch
from torch.testing import assert_close

from modalign.encoders.tokens import Tokens
from modalign.errors import ModalignError
from modalign.language import load_language_model

IMAGE = ["image"]
PLAIN = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {**PLAIN, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
EXPERTS = {**GROUPED, "moe_intermediate_size": 16, "num_experts_per_tok": 2}
PER_LAYER = {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0}
GEMMA_4 = {**GROUPED, "global_head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]}
BART = {"d_model": 32, "decoder_start_token_id": 0, "init_std": 0.2, "max_position_embeddings": 128} | {
    f"{side}_{size}": value
    for side in ("encoder", "decoder")
    for size, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
T5 = {
    "d_model": 32,
    "d_ff": 48,
    "d_kv": 8,
    "num_layers": 1,
    "num_decoder_layers": 1,
    "decoder_start_token_id": 0,
}
WORKING = [
    ("olmo", {**GROUPED, "clip_qkv": 0.5}),
    ("olmo2", GROUPED),
    ("gemma", GROUPED),
    ("gemma3_text", {**GROUPED, "sliding_window": 8}),
    ("gemma4_text", {**GEMMA_4, "hidden_size_per_layer_input": 0}),
    ("granite", {**GROUPED, "embedding_multiplier": 3.0, "logits_scaling": 2.0}),
    ("cohere", GROUPED),
    ("phi", GROUPED),
    ("phi3", GROUPED),
    ("smollm3", GROUPED),
    ("mixtral", EXPERTS),
    ("qwen3_moe", {**EXPERTS, "num_experts": 4}),
    ("gpt_neox", PLAIN),
    (
        "gpt_neo",
        {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "attention_types": [[["global", "local"], 1]]},
    ),
    ("gptj", {"n_embd": 32, "n_layer": 2, "n_head": 4, "rotary_dim": 4}),
    ("gpt_bigcode", {"n_embd": 32, "n_layer": 2, "n_head": 4}),
    ("opt", {**PLAIN, "ffn_dim": 48, "word_embed_proj_dim": 16}),
    ("falcon", PLAIN),
    ("mpt", {"d_model": 32, "n_layers": 2, "n_heads": 4}),
    ("xglm", {"d_model": 32, "num_layers": 2, "attention_heads": 4, "ffn_dim": 48}),
    ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    ("mt5", T5),
    ("umt5", T5),
    ("bart", {**BART, "decoder_start_token_id": 2, "scale_embedding": True}),
    ("m2m_100", BART),
    ("marian", {**BART, "scale_embedding": True}),
    ("pegasus", {**BART, "scale_embedding": True}),
]
REFUSED = [
    ("bert", {**PLAIN, "initializer_range": 0.2}),
    ("gemma3n_text", {**GROUPED, **PER_LAYER, "laurel_rank": 4}),
    ("gemma4_text", {**GEMMA_4, **PER_LAYER}),
]


@pytest.mark.parametrize(("family", "sizes"), WORKING, ids=[family for family, _ in WORKING])
def test_a_prefix_of_word_embeddings_acts_as_those_words_do(tiny_checkpoint, family, sizes):
    folder = tiny_checkpoint(family, sizes)
    model = load_language_model(folder, lora_rank=0 if family == "mamba" else 2)
    theirs = type(model.model).from_pretrained(folder, attn_implementation="eager")
    theirs.generation_config = model.model.generation_config
    words = torch.tensor([[40, 41, 42], [50, 51, 52]])
    prefix = Tokens(model.word_embeddings(words), torch.tensor([[True] * 3, [True, False, False]]))
    captions = [["a dog runs", "a dog is wet"], ["two men sit"]]
    losses, _ = model.caption_loss(prefix, IMAGE, captions)
    assert_close(losses, model.plain_caption_loss(prefix, IMAGE, captions)[0], rtol=1e-4, atol=1e-4)

    template = model.tokenizer.template(IMAGE, None)
    prompt = torch.tensor([[*template.before, 50, *template.after]])
    reply = torch.tensor([[*model.tokenizer.encode(captions[1])[0], model.tokenizer.end]])
    if model.encoder_decoder:
        start = torch.tensor([[sizes["decoder_start_token_id"]]])
        logits = theirs(prompt, decoder_input_ids=torch.cat([start, reply[:, :-1]], 1)).logits[0]
    else:
        logits = theirs(torch.cat([prompt, reply[:, :-1]], 1)).logits[0, -reply.shape[1] :]
    expected = torch.nn.functional.cross_entropy(logits, reply[0], reduction="sum")
    assert_close(losses[1], expected, rtol=1e-4, atol=1e-4)

    for beams in (1, 2):
        ids = theirs.generate(
            prompt, attention_mask=torch.ones_like(prompt), num_beams=beams, max_new_tokens=3
        )
        written = ids[0, 0 if model.encoder_decoder else prompt.shape[1] :].tolist()
        assert model.generate(prefix, IMAGE, None, beams, 3)[1] == model.tokenizer.decode(written)


@pytest.mark.parametrize(("family", "sizes"), REFUSED, ids=[family for family, _ in REFUSED])
def test_a_model_that_cannot_write_behind_a_prefix_is_refused(tiny_checkpoint, family, sizes):
    with pytest.raises(ModalignError, match=rf"\({family}\) cannot write behind a prefix"):
        load_language_model(tiny_checkpoint(family, sizes))


def test_marians_scale_is_saved_and_older_models_keep_theirs(tiny_checkpoint):
    model = load_language_model(tiny_checkpoint("marian", {**BART, "scale_embedding": True}))
    settings = model.settings()
    rebuilt = load_language_model("", settings=settings)
    older = load_language_model("", settings={key: settings[key] for key in ("name", "revision")})
    assert rebuilt.embedding_scale == model.embedding_scale == pytest.approx(older.embedding_scale * 32**0.5)
    assert_close(rebuilt.word_embeddings([7]), older.word_embeddings([7]) * 32**0.5)
