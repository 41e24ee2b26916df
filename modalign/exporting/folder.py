"""The folder of an export, whole or absent, and the `export.json` that describes it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from modalign.errors import BadArgument
from modalign.exporting.llava import write_llava
from modalign.exporting.onnx_graphs import write_onnx
from modalign.models.folder import load
from modalign.models.model import Model, build_model
from modalign.models.weights import own_state
from modalign.storage import STAGING_FOLDER, claim_folder, write_versioned

EXPORT_FILE = "export.json"
WRITERS = {"onnx": write_onnx, "transformers": write_llava}


def export(model: Model | str | Path, out: str | Path, format: str = "onnx") -> list[Path]:
    """Write a model in float32 for other tools, and check its outputs. Returns the files written.

    Args:
        model: A model, its folder or its Hugging Face id.
        out: A new or empty folder.
        format: `onnx` for each tower with its fusion, or `transformers` for a model with the llava fusion.
    """
    if format not in WRITERS:
        raise BadArgument("format", f"must be {' or '.join(WRITERS)}, not {format!r}")
    out = Path(out).expanduser()
    with _staged(out) as folder, torch.random.fork_rng(devices=[]):
        write_versioned(folder / EXPORT_FILE, "export", WRITERS[format](_in_float32(model), folder))
    return sorted(path for path in out.rglob("*") if path.is_file())


def _in_float32(model: Model | str | Path) -> Model:
    """The model on the CPU in float32. One that the caller holds is copied, and left as it is."""
    if not isinstance(model, Model):
        return load(model, precision="float32", device="cpu")
    copy = build_model(model.spec, torch.device("cpu"), "float32")
    copy.folder = model.folder
    copy.network.load_state_dict(model.network.state_dict(), strict=False)  # It has no tower yet.
    for name, tower in model.towers.items():
        if state := own_state(tower):
            (copy.encoder(name) if name in model.spec.encoders else copy.language_model).load_state_dict(
                state, strict=False
            )
    return copy


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """Yield a folder whose contents move into `out` only once they are all there, `export.json` last."""
    staging = out / STAGING_FOLDER
    with claim_folder(out, EXPORT_FILE):
        shutil.rmtree(staging, ignore_errors=True)  # What a killed export left.
        staging.mkdir()
        try:
            yield staging
            for path in sorted(staging.iterdir(), key=lambda path: path.name == EXPORT_FILE):
                path.rename(out / path.name)
        finally:
            shutil.rmtree(staging)
