"""A run's folder, which belongs to one set of settings and data, and the record of a model's training."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from modalign import distributed
from modalign.datasets import Item, Pairs
from modalign.datasets.loading import read_pairs
from modalign.datasets.splits import carved_as_in_version_1
from modalign.encoders.languages import MULTILINGUAL, choose_text_encoder
from modalign.errors import ModalignError
from modalign.hardware import choose_device
from modalign.settings import Config, Settings, read_config, resolve_settings
from modalign.storage import (
    RUN_FILE,
    claim_folder,
    folder_conflict,
    read_versioned,
    refuse_folder,
    stored_version,
    write_text,
    write_versioned,
)
from modalign.training.experiment import Experiment, holds_transcripts
from modalign.training.loop import own_random_state
from modalign.training.objective import OBJECTIVES

RECORD_FILE = "training.json"
HASH_DIGITS = 16
# Beams that are ranked by their mean probability favour a word repeated without end.
TRANSCRIPT_DEFAULTS = {"token_rate": 10.0, "beams": 1, "length_penalty": 0.0}
# The data's fingerprint stands for where it lies and how it is read.
LEAVE_RESULT_ALONE = {"out", "device", "tensorboard", "data", "media_root", "encoding"}
# What version 1 did, where today's defaults differ or the setting is new.
VERSION_1_DEFAULTS: dict[str, Any] = {
    "beams": 1,
    "length_penalty": 1.0,
    "lora_rank": 0,
    "word_warm_up": False,
    "consensus": 0.0,
    "token_rate": 0.0,
}
VERSION_1_PRESETS = {"accurate": {"rerank": True}}


@contextmanager
def start_experiment(command: str, data: Any, config: Config, given: dict[str, Any]) -> Iterator[Experiment]:
    """`data` is a path, data in memory, or None for what the config names."""
    in_memory = data is not None and not isinstance(data, str | Path)
    given = (
        read_config(config) | given | ({} if data is None else {"data": "(in memory)" if in_memory else data})
    )
    settings = resolve_settings(**given)
    asks = "objective" in given and OBJECTIVES[settings.objective].reads_conversations
    pairs = read_pairs(data if in_memory else settings.data, settings.read_options, prefer_conversations=asks)
    with own_random_state(choose_device(settings.device)):
        if resumed := _version_1_experiment(command, settings, given, pairs):
            yield resumed
            return
        objective = given.get("objective", "answer" if pairs.has_conversations else settings.objective)
        defaults = {"objective": objective, **OBJECTIVES[objective].defaults}
        if OBJECTIVES[objective].writes_text and holds_transcripts(pairs):
            defaults |= TRANSCRIPT_DEFAULTS
        settings = resolve_settings(None, **defaults | given)
        # A comparison of captions reads them too, for its lookup control.
        reads_text = not pairs.has_conversations and (
            command == "compare" or not OBJECTIVES[objective].writes_text
        )
        if reads_text and "text_encoder" not in given and "text" not in settings.encoders:
            settings = replace(settings, text_encoder=_text_encoder_for(settings, pairs))
        yield Experiment(settings, pairs)


def _text_encoder_for(settings: Settings, pairs: Pairs) -> str:
    """The preset's own if it can read the captions. Half of an aligned pair is kept whenever it can."""
    captions = [caption for item in pairs.split("train") for caption in item.captions]
    if settings.text_encoder == settings.image_encoder:
        with suppress(ModalignError):
            return choose_text_encoder([settings.text_encoder], captions)
    return choose_text_encoder([settings.text_encoder, MULTILINGUAL, "scratch"], captions)


def _version_1_experiment(
    command: str, settings: Settings, given: dict[str, Any], pairs: Pairs
) -> Experiment | None:
    """The experiment of the version 1 run that this command would have gone on with, if there is one."""
    usual = _usual_folder(command, settings, pairs)
    for folder in [usual] if settings.out else [usual, *sorted(usual.parent.glob("*-" + "[0-9a-f]" * 8))]:
        if stored_version(folder / RUN_FILE) == 1 and _has_weights(folder):
            defaults = VERSION_1_DEFAULTS | VERSION_1_PRESETS.get(settings.preset, {})
            old_settings = replace(resolve_settings(None, **defaults | given), out=str(folder))
            old_pairs = carved_as_in_version_1(pairs)
            # An --out that holds another run is refused later, by the names of what really differs.
            if settings.out or _differences(folder, _identify(command, old_settings, old_pairs)) == [
                "encoder_revisions"
            ]:
                return Experiment(old_settings, old_pairs, version_1=True)
    return None


@contextmanager
def claim_run(command: str, experiment: Experiment) -> Iterator[Path]:
    """Take the run's folder, or refuse with nothing changed."""
    settings = experiment.settings
    identity = _identify(command, settings, experiment.pairs) | {"encoder_revisions": experiment.revisions}
    folder = _usual_folder(command, settings, experiment.pairs)
    if not settings.out and folder_conflict(folder, RUN_FILE, partial(_conflict, folder, identity)):
        # A name that only this run would choose.
        folder = folder.with_name(
            f"{folder.name}-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:8]}"
        )
    conflict = partial(_conflict, folder, identity)
    refuse_folder(folder, distributed.from_first_process(folder_conflict(folder, RUN_FILE, conflict)))
    if distributed.rank():
        yield folder
        return
    with claim_folder(folder, RUN_FILE, conflict):
        if not experiment.version_1:  # Its version tells every later command which defaults hold.
            write_versioned(folder / RUN_FILE, "run", identity)
            resolved = json.loads(json.dumps({**asdict(settings), "out": None}))
            write_text(folder / "config.yaml", yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True))
        yield folder


def _usual_folder(command: str, settings: Settings, pairs: Pairs) -> Path:
    name = Path(pairs.name).stem + (f"-{settings.fusion}" if command == "train" else "")
    return Path(settings.out).expanduser() if settings.out else Path("runs") / name


def _identify(command: str, settings: Settings, pairs: Pairs) -> dict[str, Any]:
    chosen = {name: value for name, value in asdict(settings).items() if name not in LEAVE_RESULT_ALONE}
    return json.loads(json.dumps({"command": command, "data": pairs.fingerprint, **chosen}))


def _differences(folder: Path, identity: dict[str, Any]) -> list[str]:
    stored = read_versioned(folder / RUN_FILE, "run", lambda content: VERSION_1_DEFAULTS | content)
    return [name for name, value in stored.items() if identity.get(name) != value]


def _conflict(folder: Path, identity: dict[str, Any]) -> str | None:
    # A run that failed before it had any weights may be tried again with other settings.
    if (changed := _differences(folder, identity)) and _has_weights(folder):
        return f"holds another run, which differs in: {', '.join(changed)}"
    return None


def _has_weights(folder: Path) -> bool:
    return any(folder.rglob("*.safetensors"))


def write_record(folder: Path, record: dict[str, Any], pairs: Pairs, source: Path | None) -> None:
    """Also keep hashes of the media that shaped the model, those of the model it began from included."""
    write_text(folder / RECORD_FILE, json.dumps(record, indent=2) + "\n")
    for split in ("train", "val"):
        hashes = _seen(source, split).union(*map(_hashes, pairs.split(split)))
        write_text(folder / f"seen-{split}.txt", "\n".join(sorted(hashes)) + "\n")


def read_record(folder: Path) -> dict[str, Any]:
    return json.loads((folder / RECORD_FILE).read_bytes())


def unseen_by(
    folder: Path | None, items: Sequence[Item], splits: Sequence[str], by_question: bool = False
) -> list[Item]:
    """The items that the model in `folder` did not meet in these splits of its own data.

    Data that is split `by_question` asks new questions about known pictures, so only the conversations that
    the model met are taken out.
    """
    seen = set[str]().union(*(_seen(folder, split) for split in splits))
    if not by_question:
        return [item for item in items if seen.isdisjoint(_hashes(item))]
    new = ([each for each in item.conversations if each.digest[:HASH_DIGITS] not in seen] for item in items)
    return [item.with_conversations(left) for item, left in zip(items, new, strict=True) if left]


def _seen(folder: Path | None, split: str) -> set[str]:
    file = folder / f"seen-{split}.txt" if folder else None
    return set(file.read_text(errors="replace").split()) if file and file.exists() else set()


def _hashes(item: Item) -> set[str]:
    digests = [media.digest for _, media in item.attachments] + [each.digest for each in item.conversations]
    return {digest[:HASH_DIGITS] for digest in digests}
