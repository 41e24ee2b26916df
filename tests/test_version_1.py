"""A model and an index as version 1 stored them. Never write them again: later releases must open them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import modalign

STORED = Path(__file__).parent / "version_1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


@pytest.mark.parametrize("name", ["perceiver", "converter"])
def test_a_model_gives_the_same_embeddings(name):
    model = modalign.load(name, precision="float32", device="cpu")
    for modality, raws in EXPECTED["inputs"].items():
        assert_close(
            model.encode(**{modality: raws}), torch.tensor(EXPECTED[name][modality]), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("rule", ["cosine", "corrected", "reranked"])
def test_an_index_gives_the_same_hits(rule):
    hits = modalign.search(
        "index", EXPECTED["inputs"]["text"][0], rule=rule, precision="float32", device="cpu"
    )
    assert {Path(hit.path).name: hit.score for hit in hits} == pytest.approx(EXPECTED["hits"][rule], abs=1e-3)
