"""The folder of an export, whole or absent, and the `export.json` that describes it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from modalign.errors import BadArgument, import_extra
from modalign.exporting.graph import Graph
from modalign.exporting.llava import check_exportable, write_llava
from modalign.exporting.tracing import write_graph
from modalign.features.dataset import JOINT, modalities_of
from modalign.models.folder import load
from modalign.models.model import Model, build_model
from modalign.models.weights import own_state
from modalign.progress import note
from modalign.storage import STAGING_FOLDER, claim_folder, write_versioned

EXPORT_FILE = "export.json"


def export(model: Model | str | Path, out: str | Path, format: str = "onnx") -> list[Path]:
    """Write a model in float32 for other tools, and check it against ourselves. Returns the files written.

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


def _write_transformers(model: Model, folder: Path) -> dict[str, Any]:
    check_exportable(model.spec)
    write_llava(model, folder)
    return {"class": "LlavaForConditionalGeneration"}


def _write_onnx(model: Model, folder: Path) -> dict[str, Any]:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
    graphs = {name: Graph(model, modalities) for name, modalities in _views(model).items()}
    modalities = [name for name in graphs if name != JOINT]
    content: dict[str, Any] = {
        "preprocessing": {name: _save_preprocessing(model, name, folder) for name in modalities},
        "graphs": {},
    }
    for name, graph in graphs.items():
        note(f"Exporting {name}.onnx.")
        content["graphs"][f"{name}.onnx"] = write_graph(graph, folder / f"{name}.onnx")
    if model.spec.language:
        content["prompt"] = model.spec.language.prompt
    return content


WRITERS = {"onnx": _write_onnx, "transformers": _write_transformers}


def _views(model: Model) -> dict[str, tuple[str, ...]]:
    """The modalities that each graph takes."""
    media = {view: modalities_of(view, model.spec.media) for view in model.spec.views}
    return media if model.spec.language else {"text": ("text",), **media}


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


def _save_preprocessing(model: Model, modality: str, folder: Path) -> dict[str, Any]:
    files = folder / modality
    files.mkdir()
    settings = model.encoder(modality).save_preprocessing(files)
    if not any(files.iterdir()):
        files.rmdir()
    return {"encoder": model.spec.encoders[modality].name, **settings}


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
