"""`modalign.train`, and the opening steps that `compare` shares with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modalign.datasets import Pairs
from modalign.datasets.loading import read_pairs
from modalign.errors import ModalignError
from modalign.hardware import choose_device
from modalign.models.model import Model
from modalign.progress import note
from modalign.settings import Config, Settings, resolve_settings
from modalign.training import run_folder
from modalign.training.seeding import own_random_state
from modalign.training.trial import run_trial
from modalign.training.tuning import choose_rate
from modalign.training.workbench import Workbench


def settings_and_pairs(data: Any, config: Config, given: dict[str, Any]) -> tuple[Settings, Pairs]:
    """`data` is a path, data in memory, or None for what the config names."""
    in_memory = data is not None and not isinstance(data, str | Path)
    named = {} if data is None else {"data": "(in memory)" if in_memory else data}
    settings = resolve_settings(config, **named, **given)
    return settings, read_pairs(data if in_memory else settings.data, settings.read_options)


@contextmanager
def open_run(bench: Workbench, command: str, default_name: str) -> Iterator[Path]:
    identity = run_folder.identify(command, bench.settings, bench.pairs.fingerprint, bench.revisions)
    out = bench.settings.out
    folder = Path(out).expanduser() if out else run_folder.default_folder(default_name, identity)
    with run_folder.claim(folder, identity, bench.settings):
        yield folder


def train(data: Any = None, *, config: Config = None, **settings: Any) -> Model:
    """Train one model, save it in `out`, and return it. The same call again resumes.

    `data` is whatever `load_pairs` takes. `settings` are the fields of `Settings`.
    """
    resolved, pairs = settings_and_pairs(data, config, settings)
    if len(resolved.tokens) > 1:
        raise ModalignError("`train` takes one value for --tokens. `compare` sweeps over several.")
    with own_random_state(choose_device(resolved.device)):
        bench = Workbench(resolved, pairs)
        spec = bench.spec(resolved.fusion, resolved.tokens[0])
        if resolved.rerank and not (spec.reranker or spec.language):
            note("Only the converter and the perceiver have a re-ranker.")
        with open_run(bench, "train", f"{Path(pairs.name).stem}-{resolved.fusion}") as folder:
            rate = choose_rate(bench, spec, folder / "trials")
            return run_trial(bench, spec, resolved.seed, folder, rate).model
