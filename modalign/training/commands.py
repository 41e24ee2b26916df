"""`modalign.train` and `modalign.evaluate`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from modalign import model_folder
from modalign.datasets import Pairs
from modalign.errors import ModalignError
from modalign.model import Model
from modalign.progress import note
from modalign.settings import Settings, resolve_settings
from modalign.training import run_folder
from modalign.training.corpus import Corpus
from modalign.training.testing import score
from modalign.training.trial import run_trial
from modalign.training.tuning import choose_rate
from modalign.training.workbench import Workbench, read_pairs


def settings_and_pairs(data: Any, config: str | Path | None, given: dict[str, Any]) -> tuple[Settings, Pairs]:
    """`data` is a path, data in memory, or None for what the config names."""
    in_memory = data is not None and not isinstance(data, str | Path)
    named = {} if data is None else {"data": "(in memory)" if in_memory else data}
    settings = resolve_settings(config, **named, **given)
    return settings, read_pairs(data if in_memory else settings.data, settings.read_options)


@contextmanager
def open_run(bench: Workbench, command: str, default_name: str) -> Iterator[Path]:
    identity = run_folder.identify(command, bench.settings, bench.pairs.fingerprint, bench.revisions)
    out = bench.settings.out
    folder = Path(out) if out else run_folder.default_folder(default_name, identity)
    with run_folder.claim(folder, identity, bench.settings):
        yield folder


def train(data: Any = None, *, config: str | Path | None = None, **settings: Any) -> Model:
    """Train one model, save it in `out`, and return it. The same call again resumes.

    `data` is whatever `load_pairs` takes. `settings` are the fields of `Settings`.
    """
    resolved, pairs = settings_and_pairs(data, config, settings)
    if len(resolved.tokens) > 1:
        raise ModalignError("`train` takes one value for --tokens. `compare` sweeps over several.")
    with torch.random.fork_rng(devices=[]):
        bench = Workbench(resolved, pairs)
        spec = bench.spec(resolved.fusion, resolved.tokens[0])
        with open_run(bench, "train", f"{Path(pairs.name).stem}-{resolved.fusion}") as folder:
            rate = choose_rate(bench, spec, folder / "trials")
            return run_trial(bench, spec, resolved.seed, folder, rate, resolved.init_from).model


def evaluate(
    model: Model | str | Path,
    data: Any,
    *,
    split: str | None = None,
    beams: int = 1,
    precision: str = "auto",
    device: str = "auto",
    **read_options: Any,
) -> dict[str, Any]:
    """Score a model on one split of the data: by default `test`; `all` takes every item."""
    if not isinstance(model, Model):
        model = model_folder.load(model, precision=precision, device=device)
    pairs = read_pairs(data, read_options)
    split = split or "test"
    chosen = pairs.items if split == "all" else pairs.split(split)
    if split in pairs.carved:
        note(f"Scoring {len(chosen):,} of {len(pairs):,} items. If none was trained on, use --split all.")
    known = set(model.spec.media)
    items = [
        replace(item, media={name: media for name, media in item.media.items() if name in known})
        for item in chosen
        if known & set(item.media)
    ]
    if not items:
        raise ModalignError(f"The {split} split of {pairs} has no {' or '.join(model.spec.media)} to score.")
    if len(items) < len(chosen):
        note(f"Left out {len(chosen) - len(items):,} items that have no {' or '.join(model.spec.media)}.")
    present = {modality for item in items for modality in item.media} | {"text"}
    corpus = Corpus.encode(
        items, {name: model.encoder(name) for name in model.spec.encoders if name in present}
    )
    counts = {"split": split, "items": len(items), "captions": len(corpus.texts), "skipped": pairs.skipped}
    default_rule = {} if model.spec.language else {"default_rule": model.spec.scoring.rule}
    return {**score(model, corpus, beams).figures, **default_rule, **counts}
