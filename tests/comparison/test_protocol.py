import json
import random
import shlex
from dataclasses import replace
from statistics import fmean

import pytest
import torch

import modalign
from modalign.cli import main
from modalign.datasets import load_pairs
from modalign.datasets.splits import folds
from modalign.evaluation import retrieval_metrics
from tests.tiny_checkpoints import tiny_checkpoint
from tests.training.experiments import experiment_for, frozen_towers, pictures_of

STRATEGIES = ["converter", "perceiver"]


@pytest.fixture(scope="module")
def comparison(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparison")
    return folder, modalign.compare(**quick, **frozen_towers(), seeds=2, tokens=[4, 32], out=folder)


def test_results_hold_every_method_seed_and_difference(comparison):
    folder, results = comparison
    assert json.loads((folder / "results.json").read_text()) == results
    assert list(results["methods"]) == [*STRATEGIES, "converter-linear", "pool", "cca"]
    converter, perceiver = (results["methods"][name] for name in STRATEGIES)
    by_seed = [seed["image_to_text"]["R@5"] for seed in converter["seeds"]]
    assert len(by_seed) == 2 and converter["image_to_text"]["R@5"] == pytest.approx(sum(by_seed) / 2)
    gap = results["differences"]["converter-perceiver"]
    assert gap["difference"] == pytest.approx(converter["mean_recall"] - perceiver["mean_recall"])
    assert gap["interval"][0] <= gap["difference"] <= gap["interval"][1]
    assert ("no measurable difference" in results["verdict"]) != gap["measurable"]
    assert "<h1" in (folder / "report.html").read_text()


def test_the_strategies_are_matched_at_each_budget(comparison):
    assert [point["tokens"] for point in comparison[1]["sweep"]] == [4, 32]
    for point in comparison[1]["sweep"]:
        assert list(point["methods"]) == STRATEGIES
        converter, perceiver = (point["methods"][name] for name in STRATEGIES)
        assert converter["tokens"] == perceiver["tokens"] == point["tokens"]
        assert converter["parameters"] == pytest.approx(perceiver["parameters"], rel=0.1)


@pytest.mark.parametrize("method", [*STRATEGIES, "cca"])
def test_a_saved_model_gives_its_seeds_recall_from_the_raw_files(comparison, scenes, method):
    folder, results = comparison
    model, items = modalign.load(folder / method, precision="float32"), load_pairs(scenes).split("test")
    texts = sorted({caption for item in items for caption in item.captions})
    relevance = torch.tensor([[text in item.captions for text in texts] for item in items])
    for modality in ("image", "text"):  # As the cache rounds them, which can turn a near tie.
        model.encoder(modality).register_forward_hook(
            lambda encoder, inputs, tokens: tokens.with_values(tokens.values.half().float())
        )
    images = model.encode_image([item.media["image"].open() for item in items])
    live = retrieval_metrics(model.similarity(images, model.encode_text(texts)), relevance)
    first_seed, evaluated = results["methods"][method]["seeds"][0], modalign.evaluate(model, scenes)
    assert all(live[direction] == first_seed[direction] == evaluated[direction] for direction in live)


def test_the_reported_command_resumes_to_the_same_results(comparison, capsys):
    folder, results = comparison
    assert main([*shlex.split(results["command"])[1:], "--out", str(folder)]) == 0
    assert results["verdict"].split(" (")[0] in capsys.readouterr().out
    assert json.loads((folder / "results.json").read_text())["differences"] == results["differences"]


def test_an_aligned_pair_always_has_its_zero_shot_row(quick, scenes, tmp_path):
    siglip, data = str(tiny_checkpoint("siglip")), pictures_of(scenes)
    settings = {**quick, "data": data, "image_encoder": siglip, "text_encoder": siglip}
    results = modalign.compare(**settings, methods="perceiver", seeds=1, out=tmp_path)
    untrained = modalign.evaluate(siglip, data, precision="float32")
    assert results["methods"]["zero-shot"]["text_to_image"] == untrained["text_to_image"]


def test_both_media_beat_either_alone_on_unseen_joint_scenes(tmp_path):
    results = modalign.compare("scenes-joint", methods=STRATEGIES, seeds=1, out=tmp_path)
    for method in results["methods"].values():
        recall = method["by_view"]
        assert recall["joint"] > max(recall["image"], recall["audio"]) + 15
        assert min(recall.values()) > 3 * results["chance"]


def test_captions_beat_their_wrong_media_control(tmp_path):
    results = modalign.compare(
        "scenes", objective="caption", methods="converter", seeds=1, epochs=4, out=tmp_path
    )
    gap = results["differences"]["converter-wrong_media"]
    assert gap["interval"][0] > 50 and gap["others"]["loss"]["interval"][1] < 0
    assert results["methods"]["converter"]["bleu4"] > 30
    training_captions = {caption for item in load_pairs("scenes").split("train") for caption in item.captions}
    assert results["methods"]["lookup"]["cider"] > 2 * results["methods"]["lookup"]["wrong_media"]["cider"]
    assert any(caption in (tmp_path / "report.html").read_text() for caption in training_captions)


def test_pictures_find_sounds_when_only_captions_link_them(tmp_path):
    pairs = load_pairs("scenes")
    halves = random.Random(0).choices(["image", "audio"], k=len(pairs))
    items = [
        replace(item, media={half: item.media[half]}) for item, half in zip(pairs.items, halves, strict=True)
    ]
    model = modalign.train(replace(pairs, items=items), preset="tiny", fusion="converter", out=tmp_path)
    test = pairs.split("test")
    images, sounds = (
        model.encode(**{name: [item.media[name] for item in test]}) for name in pairs.modalities
    )
    found = model.similarity(images, sounds).argmax(1).tolist()
    right = [
        bool(set(item.captions) & set(test[row].captions)) for item, row in zip(test, found, strict=True)
    ]
    assert sum(right) / len(right) > 0.5


def test_with_shuffled_captions_every_method_is_at_chance(tmp_path):
    """Over four shuffles, since one in twenty of a single run's intervals misses by design."""
    pairs, gaps, half_widths = load_pairs("scenes"), [], []
    for shuffle in range(4):
        captions = random.Random(shuffle).sample([item.captions for item in pairs.items], len(pairs))
        items = [
            replace(item, media={"image": item.media["image"]}, captions=texts)
            for item, texts in zip(pairs.items, captions, strict=True)
        ]
        settings = {
            **frozen_towers(),
            "preset": "tiny",
            "epochs": 4,
            "seeds": 1,
            "out": tmp_path / str(shuffle),
        }
        results = modalign.compare(replace(pairs, items=items), **settings)
        methods = results["methods"].values()
        gaps.append([method["mean_recall"] - results["chance"] for method in methods])
        half_widths += [method["intervals"]["mean_recall"][1] - method["mean_recall"] for method in methods]
    assert max(abs(fmean(of_method)) for of_method in zip(*gaps, strict=True)) < 0.8 * min(half_widths)


def test_the_default_converter_matches_the_default_perceiver(quick):
    experiment = experiment_for(quick, **frozen_towers(), preset="fast")
    sizes = [
        experiment.new_model(experiment.spec(name, 16), 0).network.fusion.count_parameters()
        for name in STRATEGIES
    ]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.1)


@pytest.fixture(scope="module")
def unsplit(quick, scenes):
    rows = [{"image": row["image"], "caption": row["caption"]} for row in pictures_of(scenes)]
    return {**quick, **frozen_towers(), "data": rows}


def test_a_small_carved_test_split_is_cross_validated(unsplit, tmp_path):
    siglip = str(tiny_checkpoint("siglip"))
    results = modalign.compare(**unsplit, methods=["converter", "cca"], baseline=siglip, out=tmp_path)
    assert (results["folds"], results["tested"], results["gallery"], results["seeds"]) == (5, 96, 19, [0])
    assert list(results["methods"]) == ["converter", "cca", "zero-shot"]
    assert "converter-zero-shot" in results["differences"] and results["recommendation"] in results["methods"]

    hits = 0
    for number, fold in enumerate(folds(load_pairs(unsplit["data"])), 1):
        figures = modalign.evaluate(
            tmp_path / "trials" / f"converter-tokens4-fold{number}", fold, split="test", precision="float32"
        )
        hits += figures["items"] * figures["image_to_text"]["R@5"]
    converter = results["methods"]["converter"]
    assert converter["image_to_text"]["R@5"] == pytest.approx(hits / 96)
    saved = modalign.evaluate(tmp_path / "converter", unsplit["data"], split="test", precision="float32")
    assert saved["mean_recall"] == converter["seeds"][0]["mean_recall"]


def test_a_users_own_small_test_split_is_respected(comparison):
    assert (comparison[1]["folds"], comparison[1]["tested"]) == (0, 16)


def test_a_baseline_is_scored_untrained_on_the_same_split(quick, scenes, retrieval_model, tmp_path):
    siglip, data = str(tiny_checkpoint("siglip")), pictures_of(scenes)
    settings = {**quick, **frozen_towers(), "methods": "cca", "baseline": siglip}
    results = modalign.compare(**{**settings, "data": data}, out=tmp_path / "pictures")
    untrained = modalign.evaluate(siglip, data, precision="float32")
    assert results["methods"]["zero-shot"]["mean_recall"] == untrained["mean_recall"]
    with pytest.raises(modalign.ModalignError, match="must embed what the data has"):
        modalign.compare(**settings, out=tmp_path / "with sounds")


def test_a_strategy_beside_the_map_stands_outside_the_verdict(quick, tmp_path):
    results = modalign.compare(
        **quick, **frozen_towers(), methods=["perceiver", "perceiver+cca"], seeds=1, out=tmp_path
    )
    shortcuts = [set(modalign.load(tmp_path / name).network.shortcuts) for name in results["methods"]]
    assert shortcuts == [{"text"}, {"image", "audio", "text"}]
    assert not any("+cca" in caveat for caveat in results["caveats"])
