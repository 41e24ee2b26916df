from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import modalign
from modalign.encoders import Layout, Tokens
from modalign.features.dataset import Chunk
from modalign.fusion import Converter, Perceiver
from modalign.fusion.regions import fuse_at_rate
from modalign.training.loop import Loop
from modalign.training.recipe import RECIPES
from modalign.training.tempo import at_random_tempo
from tests.tiny_checkpoints import tiny_checkpoint
from tests.training.experiments import before_stage, experiment_for, frozen_towers

WORDS = {"red": 300, "green": 900, "blue": 2700}


@pytest.fixture(scope="module")
def speech():
    """Each word is a tone of 0.3 s."""
    random, seconds, rows = np.random.default_rng(0), np.arange(4800) / 16_000, []
    for number in range(40):
        words = random.choice(list(WORDS), 1 + number % 4)
        tones = np.concatenate([0.3 * np.sin(2 * np.pi * WORDS[word] * seconds) for word in words])
        split = "train" if number < 28 else "val" if number < 34 else "test"
        clip = tones + 0.01 * random.standard_normal(len(tones)), 16_000
        rows.append({"audio": clip, "transcript": " ".join(words), "split": split})
    return rows


@given(lengths=st.lists(st.integers(1, 70), min_size=2, max_size=3))
def test_both_strategies_give_tokens_at_the_rate_alone_and_in_a_batch(lengths):
    torch.manual_seed(0)
    rows = [torch.randn(length, 6) for length in lengths]
    batch = Tokens.pad(rows, Layout(rate=50))
    batch.values[~batch.mask] = 99
    for fusion in (
        Converter({"audio": 6}, 8, 4, stack=5, skip=False),
        Perceiver({"audio": 6}, 8, 4, anchored=False),
    ):
        together = fuse_at_rate(fusion, {"audio": batch}, 10).rows()
        assert list(map(len, together)) == [-(-length // 5) for length in lengths]
        alone = [
            fuse_at_rate(fusion, {"audio": Tokens.unmasked(row[None], batch.layout)}, 10).values[0]
            for row in rows
        ]
        assert_close(together, alone, atol=1e-5, rtol=1e-5)


def test_at_a_rate_the_converter_stacks_neighbouring_frames():
    converter, frames = Converter({"audio": 6}, 8, 4, hidden_dim=0, stack=5), torch.randn(1, 45, 6)
    fused = fuse_at_rate(converter, {"audio": Tokens.unmasked(frames, Layout(rate=50))}, 10)
    assert_close(fused.values, converter.projections["audio"](frames.view(1, 9, 30)))


def test_transcripts_get_a_token_rate_and_a_word_error_rate(quick, speech, tmp_path):
    results = modalign.compare(**{**quick, "data": speech}, objective="caption", seeds=1, out=tmp_path)
    assert "--token-rate 10.0" in results["command"] and "--beams 1" in results["command"]
    assert (results["metric"], results["settings"]["token_rate"]) == ("wer", 10)
    rates = {name: row["wer"] for name, row in results["methods"].items()}
    assert list(rates) == ["converter", "perceiver", "lookup"]
    assert f"{min(rates['converter'], rates['perceiver']):.1f} against" in results["verdict"]
    assert results["methods"]["converter"]["tokens"] == results["methods"]["perceiver"]["tokens"]
    model = modalign.load(tmp_path / "perceiver", precision="float32")
    (curve,) = results["methods"]["perceiver"]["curves"]
    assert results["methods"]["perceiver"]["validated_on"] == "score"
    assert modalign.evaluate(model, speech, split="val")["wer"] == min(
        point["validation"] for point in curve[1:]
    )
    short, long = model.tokens(audio=[speech[0]["audio"], speech[3]["audio"]]).mask.sum(1)
    assert long > 3 * short and modalign.evaluate(model, speech)["wer"] == rates["perceiver"]


def test_the_warm_up_learns_the_order_of_the_words(quick, speech, tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES, "ctc", replace(RECIPES["ctc"], epochs=30, step_range=(1, 60)))
    towers = {**frozen_towers(), "language_model": str(tiny_checkpoint("llama"))}
    experiment = experiment_for(quick, **towers, data=speech, objective="caption", token_rate=10)
    model, stage = before_stage(experiment, "converter", name="words")
    curve = Loop(model, 28, 0, tmp_path).run(stage).curve
    assert curve[-1]["validation"] < curve[0]["validation"] / 3


@given(lengths=st.lists(st.integers(2, 70), min_size=1, max_size=3), step=st.integers(0, 99))
def test_another_tempo_keeps_a_clips_order_and_nearly_all_of_its_frames(lengths, step):
    clips = Tokens.pad([torch.arange(length)[:, None] for length in lengths], Layout(leading=1, rate=50))
    varied = at_random_tempo(Chunk(None, {"audio": clips}, {}), 0, step).features["audio"]
    for length, row in zip(lengths, varied.rows(), strict=True):
        frames = row[:, 0].tolist()
        assert frames[:2] == [0, 1] and length - 2 <= frames[-1] < length
        assert {later - earlier for earlier, later in pairwise(frames)} <= {0, 1, 2}
