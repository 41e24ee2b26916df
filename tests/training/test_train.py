import errno
import json
import os
from dataclasses import replace

import pytest
import torch
from filelock import FileLock
from torch.testing import assert_close

import modalign
from modalign import ModalignError
from modalign.datasets import load_pairs
from modalign.models.scoring import embed_dataset
from modalign.models.weights import read_tensors
from modalign.training import Retrieval, loop, register_objective
from modalign.training.checkpoint import History
from modalign.training.objective import OBJECTIVES
from tests.tiny_checkpoints import tiny_checkpoint
from tests.training.experiments import (
    before_stage,
    dataset_of,
    experiment_for,
    frozen_towers,
    interrupt_at,
    pictures_of,
    weights_of,
)


@pytest.fixture(scope="module")
def pictures(quick, scenes):
    return {**quick, **frozen_towers(), "data": pictures_of(scenes)}


@pytest.mark.parametrize(
    ("fault", "at_write"),
    [(KeyboardInterrupt(), 7), (OSError(errno.ENOSPC, "No space left"), 14), (KeyboardInterrupt(), 25)],
)
def test_an_interrupted_run_ends_with_the_same_weights(
    quick, retrieval_model, tmp_path, monkeypatch, fault, at_write
):
    settings = {**quick, "fusion": "perceiver", "rerank": True, "out": tmp_path}
    writes = iter(range(1, 1000))

    def failing_sync(descriptor):
        if next(writes) == at_write - 3:
            raise fault

    with monkeypatch.context() as patch, pytest.raises(type(fault)):
        patch.setattr(os, "fsync", failing_sync)
        modalign.train(**settings)
    with pytest.raises(ModalignError, match="not a finished model"):
        modalign.load(tmp_path)
    modalign.train(**settings)
    assert weights_of(tmp_path) == weights_of(retrieval_model)
    epochs = [json.loads(line)["epoch"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert epochs == [0, 0.5, 1, 1.5, 2]
    assert not [*tmp_path.glob("checkpoint*"), *tmp_path.glob("*.partial")]


def test_a_non_finite_loss_stops_and_keeps_the_last_good_checkpoint(quick, tmp_path, monkeypatch):
    loss, divisors = Retrieval.loss, iter([1, 1, 0])
    monkeypatch.setattr(Retrieval, "loss", lambda self, batch: (loss(self, batch).total / next(divisors), 1))
    with pytest.raises(ModalignError, match="not finite at step 3"):
        modalign.train(**quick, out=tmp_path)
    (checkpoint,) = tmp_path.glob("checkpoint*")
    assert all(tensor.isfinite().all() for tensor in read_tensors(checkpoint).values())


def test_a_folder_with_other_contents_is_refused_untouched(quick, retrieval_model, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(ModalignError, match="already holds other files"):
        modalign.train(**quick, out=tmp_path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("config.json", "mine")]
    with pytest.raises(ModalignError, match="another run, which differs in: seed"):
        modalign.train(**quick, rerank=True, seed=5, out=retrieval_model)
    with FileLock(retrieval_model / ".modalign.lock"), pytest.raises(ModalignError, match="Another modalign"):
        modalign.train(**quick, rerank=True, out=retrieval_model)


def test_the_saved_config_repeats_the_run_and_leaves_the_callers_seed_alone(converter_model, tmp_path):
    state = torch.get_rng_state()
    modalign.train(config=converter_model / "config.yaml", out=tmp_path, tensorboard=True)
    assert weights_of(tmp_path) == weights_of(converter_model)
    assert torch.equal(torch.get_rng_state(), state)
    assert list((tmp_path / "tensorboard").glob("events*"))


@pytest.mark.parametrize("fusion", ["converter", "perceiver"])
@pytest.mark.parametrize("start", ["cca", "zero-shot"])
def test_step_zero_equals_the_closed_form_start(pictures, fusion, start):
    aligned = dict.fromkeys(("image_encoder", "text_encoder"), str(tiny_checkpoint("siglip")))
    experiment = experiment_for(pictures, **(aligned if start == "zero-shot" else {"start": "cca"}))
    embedded = []
    for method in (fusion, start):
        model, _ = before_stage(experiment, method)
        embedded.append(
            [side.vectors for side in embed_dataset(model, experiment.dataset("val"), "image")[:2]]
        )
    assert_close(*embedded)


def test_condensed_and_summarised_features_equal_the_whole_ones(pictures):
    experiment = experiment_for(pictures, start="random")
    model = experiment.new_model(experiment.spec("converter", 4), seed=0)
    fast = experiment.dataset("val").condensed(model.network.fusion.condense)
    whole = dataset_of(experiment, fast.items)
    assert fast.features["image"].bytes < whole.features["image"].bytes
    both = [
        [side.vectors for side in embed_dataset(model, dataset, "image")[:2]] for dataset in (fast, whole)
    ]
    assert_close(*both, atol=1e-3, rtol=0)


def test_tuning_trains_and_saves_only_the_last_layers(pictures, tmp_path, monkeypatch):
    rising = iter(range(99))
    monkeypatch.setattr(Retrieval, "recall", lambda self: next(rising))
    model = modalign.train(**pictures, tune_layers=1, out=tmp_path)
    saved = read_tensors(tmp_path / "model-image.safetensors")
    original = experiment_for(pictures, tune_layers=1).encoders["image"].state_dict()
    assert saved and len(saved) < len(original) / 2
    assert any(not torch.equal(tensor, original[name]) for name, tensor in saved.items())
    assert_close({name: model.encoder("image").state_dict()[name] for name in saved}, saved)


def test_the_learning_rate_is_chosen_on_validation(quick, tmp_path):
    modalign.train(**quick, fusion="pool", learning_rate=[1e-9, 3e-3, 1e30], out=tmp_path)
    assert json.loads((tmp_path / "training.json").read_text())["recipe"]["learning_rate"] == 3e-3


def test_training_keeps_the_best_validation_and_stops_when_patience_ends(quick, tmp_path, monkeypatch):
    scores, states = iter([1, 5, 2, 3, 9]), []

    def validate(objective):
        states.append(objective.model.network.readout.output.bias.clone())
        return next(scores)

    monkeypatch.setattr(Retrieval, "recall", validate)
    model = modalign.train(**quick, patience=2, out=tmp_path)
    assert len(states) == 4
    assert_close(model.network.readout.output.bias, states[1])


def test_only_a_gain_replaces_the_start():
    history = History()
    kept = [history.record(score, 0, True, may_keep_step_0=True) for score in (7, 7, 8, 8, 6)]
    assert kept == [True, False, True, True, False] and history.checks_without_gain == 2


def test_random_weights_are_never_kept_even_if_validation_cannot_tell(quick, scenes, tmp_path):
    rows = [{"image": row["image"], "caption": row["caption"]} for row in pictures_of(scenes)[:10]]
    with torch.no_grad():  # As in a notebook that turned gradients off.
        modalign.train(**{**quick, "data": rows, "epochs": 8}, out=tmp_path)
    record = json.loads((tmp_path / "training.json").read_text())
    assert record["best_epoch"] == 8 and record["curve"][-1]["loss"] < record["curve"][1]["loss"]


def test_all_methods_see_the_same_batches(quick, tmp_path, monkeypatch):
    batches, step = [], loop.Gradients.compute
    monkeypatch.setattr(
        loop.Gradients, "compute", lambda *given: batches.append(given[1].tolist()) or step(*given)
    )
    for fusion in ("pool", "converter"):
        modalign.train(**quick, fusion=fusion, out=tmp_path / fusion)
    assert batches[:4] == batches[4:] and sorted(batches[0] + batches[1]) == list(range(64))


@pytest.mark.parametrize("fusion", ["converter", "perceiver"])
def test_with_the_fusions_output_zeroed_nothing_of_the_input_is_left(pictures, fusion, tmp_path):
    results = modalign.compare(**pictures, methods=fusion, seeds=1, out=tmp_path)
    model = modalign.load(tmp_path / fusion, precision="float32")
    model.network.fusion.register_forward_hook(
        lambda module, inputs, fused: fused.with_values(0 * fused.values)
    )
    embeddings = model.encode_image([row["image"] for row in pictures["data"][:8]])
    assert_close(embeddings, embeddings[:1].expand(8, -1))
    assert modalign.evaluate(model, pictures["data"], split="test")["mean_recall"] <= results["chance"]


@pytest.mark.parametrize("start", ["teacher", "cca", "scratch"])
def test_continuing_from_a_model_begins_at_its_score(quick, pictures, start, tmp_path):
    settings = quick if start == "scratch" else {**pictures, "start": start}
    first = modalign.train(**settings, out=tmp_path / "first")
    # Other captions would teach a new text encoder another vocabulary.
    pairs = load_pairs(settings["data"])
    items = [replace(item, captions=("zebra",)) if row < 9 else item for row, item in enumerate(pairs.items)]
    changed = {**settings, "data": replace(pairs, items=items), "start": None}
    modalign.train(**changed, init_from=first.folder, seed=1, out=tmp_path / "second")
    before, after = (
        json.loads((tmp_path / run / "training.json").read_text()) for run in ("first", "second")
    )
    assert after["curve"][0]["validation"] == pytest.approx(before["validation"])
    assert after["validation"] >= before["validation"]


def test_a_run_with_muon_resumes_to_the_same_weights(pictures, tmp_path, monkeypatch):
    settings = {**pictures, "output_dim": 80, "embedding_dim": 80}
    modalign.train(**settings, out=tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, "contrastive", step=2)
        modalign.train(**settings, out=tmp_path / "stopped")
    (checkpoint,) = (tmp_path / "stopped").glob("checkpoint*")
    assert any(name.endswith("/momentum") for name in read_tensors(checkpoint))
    modalign.train(**settings, out=tmp_path / "stopped")
    assert weights_of(tmp_path / "stopped") == weights_of(tmp_path / "whole")


def test_a_registered_objective_trains_with_its_own_loss(quick, tmp_path, monkeypatch):
    monkeypatch.setattr(OBJECTIVES, "classes", dict(OBJECTIVES.classes))

    @register_objective("doubled")
    class Doubled(Retrieval):
        def loss(self, batch):
            return 2 * super().loss(batch).total, 1

    losses = []
    for name in ("retrieval", "doubled"):
        modalign.train(**{**quick, "epochs": 0.5}, objective=name, out=tmp_path / name)
        losses.append(json.loads((tmp_path / name / "training.json").read_text())["curve"][1]["loss"])
    assert losses[1] == pytest.approx(2 * losses[0])
    with pytest.raises(ModalignError, match="No objective is named 'tripled'"):
        modalign.train(**quick, objective="tripled", out=tmp_path / "unknown")
