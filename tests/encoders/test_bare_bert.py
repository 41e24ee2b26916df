import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import modalign
from modalign.encoders import load_encoder
from modalign.encoders.bare_bert import bare_bert_for
from modalign.encoders.loading import describe_encoder
from tests.tiny_checkpoints import tiny_checkpoint

TEXTS = ["A red Circle, above the dog!", "[SEP] cat\tzebra", " "]


def opened(kind, precision="float32", **options):
    encoder = load_encoder(tiny_checkpoint(kind), precision=precision, **options)
    return encoder, describe_encoder(encoder, "", options)


@pytest.mark.parametrize(("precision", "int8"), [("float32", True), ("bfloat16", False), ("auto", True)])
def test_its_tokens_are_those_of_transformers_to_the_last_bit(precision, int8):
    encoder, spec = opened("plain-bert", precision, int8=int8)
    for text in TEXTS:
        bare = bare_bert_for(spec, text, precision)
        assert torch.equal(bare.encode(text).values, encoder.encode(text).values)


def test_anything_else_is_left_to_transformers():
    _, spec = opened("plain-bert")
    others = [opened("bert")[1], opened("roberta")[1], opened("plain-bert", prefix="query: ")[1]]
    for other in [*others, replace(spec, revision=None)]:
        assert bare_bert_for(other, "a dog", "float32") is None
    for text in ("ein Bär", "dog " * 70):
        assert bare_bert_for(spec, text, "float32") is None


def test_a_cold_search_imports_no_transformers_and_finds_the_same(quick, scenes, tmp_path):
    settings = {**quick, "text_encoder": str(tiny_checkpoint("plain-bert")), "rerank": True, "epochs": 1}
    model = modalign.train(**settings, out=tmp_path / "model")
    modalign.index(model, scenes / "images", tmp_path / "index")
    search = (
        f"modalign.search({str(tmp_path / 'index')!r}, 'a red ring', rule='reranked', precision='float32')"
    )
    script = f"import modalign, sys; print({search}); assert 'transformers' not in sys.modules"
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert printed.strip() == str(
        modalign.search(tmp_path / "index", "a red ring", rule="reranked", model=model)
    )
