"""The folder of a run: it belongs to one set of settings and data, and to one command at a time."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from modalign import distributed
from modalign.settings import Settings
from modalign.storage import (
    RUN_FILE,
    claim_folder,
    folder_conflict,
    read_versioned,
    refuse_folder,
    write_text,
    write_versioned,
)

# The data's fingerprint stands for where it lies and how it is read.
LEAVE_RESULT_ALONE = {"out", "device", "tensorboard", "data", "media_root", "encoding"}


def identify(command: str, settings: Settings, fingerprint: str, revisions: dict[str, Any]) -> dict[str, Any]:
    chosen = {name: value for name, value in asdict(settings).items() if name not in LEAVE_RESULT_ALONE}
    identity = {"command": command, "data": fingerprint, "encoder_revisions": revisions, **chosen}
    return json.loads(json.dumps(identity))


def default_folder(name: str, identity: dict[str, Any]) -> Path:
    """`runs/<name>` unless something else lies there; then a name that only this run would choose."""
    folder = Path("runs") / name
    if folder_conflict(folder, RUN_FILE, lambda: _conflict(folder, identity)):
        return folder.with_name(f"{name}-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:8]}")
    return folder


@contextmanager
def claim(folder: Path, identity: dict[str, Any], settings: Settings) -> Iterator[None]:
    """Take `folder` for this run, or refuse with nothing changed."""
    conflict = partial(_conflict, folder, identity)
    refuse_folder(folder, distributed.from_first_process(folder_conflict(folder, RUN_FILE, conflict)))
    if distributed.rank():
        yield
        return
    with claim_folder(folder, RUN_FILE, conflict):
        write_versioned(folder / RUN_FILE, "run", identity)
        resolved = json.loads(json.dumps({**asdict(settings), "out": None}))
        write_text(folder / "config.yaml", yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True))
        yield


def _conflict(folder: Path, identity: dict[str, Any]) -> str | None:
    stored = read_versioned(folder / RUN_FILE, "run")
    changed = [name for name, value in stored.items() if identity.get(name) != value]
    # A run that failed before it had any weights may be tried again with other settings.
    if changed and any(folder.rglob("*.safetensors")):
        return f"holds another run, which differs in: {', '.join(changed)}"
    return None
