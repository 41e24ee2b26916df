"""Each tower, with the network behind it, as an ONNX file that is checked against torch."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from modalign.encoders import Tokens
from modalign.errors import ModalignError, import_extra, is_out_of_memory
from modalign.features.dataset import JOINT, modalities_of
from modalign.models.connector import Encoded
from modalign.models.embedder import Embedder
from modalign.models.model import Model, RetrievalModel
from modalign.progress import note

OPSET = 20
TOLERANCE = 1e-4
# Indices into the examples. The checks differ from the trace in both batch size and length.
TRACED_BATCH = (1, 2)
CHECKED_BATCHES = ((0,), (1, 0, 1), (0, 2))


def write_onnx(model: Model, folder: Path) -> dict[str, Any]:
    """`model` is in float32 on the CPU. Returns what `export.json` says of the files."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
    graphs = {name: Graph(model, modalities) for name, modalities in _graph_inputs(model).items()}
    modalities = [name for name in graphs if name != JOINT]
    content: dict[str, Any] = {
        "preprocessing": {name: _save_preprocessing(model, name, folder) for name in modalities},
        "graphs": {},
    }
    for name, graph in graphs.items():
        note(f"Exporting {name}.onnx.")
        content["graphs"][f"{name}.onnx"] = _write_graph(graph, folder / f"{name}.onnx")
    if model.spec.language:
        content["prompt"] = model.spec.language.prompt
    return content


class Graph(nn.Module):
    """What one file computes: the encoders, then the network. Inputs of a fixed length have no mask."""

    def __init__(self, model: Model, modalities: Sequence[str]) -> None:
        super().__init__()
        encoders = {modality: model.encoder(modality) for modality in modalities}
        self.modalities = list(modalities)
        self.network = model.network
        self.examples = {
            modality: sorted((encoder.prepare(raw) for raw in encoder.examples()), key=len)
            for modality, encoder in encoders.items()
        }
        self.ragged = {modality for modality, rows in self.examples.items() if len(rows[0]) != len(rows[-1])}
        self.outputs = ["embedding"] if isinstance(model, RetrievalModel) else ["prefix", "prefix_mask"]
        self.eval()

    def dynamic_axes(self) -> dict[str, dict[int, str]]:
        """Each input's name, and the names of its axes that may have any size."""
        axes = {}
        for modality in self.modalities:
            axes[modality] = {0: "batch"}
            if modality in self.ragged:
                axes[modality] = axes[f"{modality}_mask"] = {0: "batch", 1: f"{modality}_length"}
        return axes

    def example_batch(self, places: Sequence[int]) -> dict[str, Tensor]:
        """Inputs made of these examples, which are in order of length."""
        batch = {}
        for modality, rows in self.examples.items():
            batch[modality], batch[f"{modality}_mask"] = Tokens.pad([rows[i % len(rows)] for i in places])
        return {name: batch[name] for name in self.dynamic_axes()}

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Prepared [B, L, ...] and masks [B, L] -> embedding [B, E], or prefix [B, K, D] and mask."""
        encoded = {}
        for modality in self.modalities:
            values = inputs[modality]
            mask = inputs.get(f"{modality}_mask", torch.ones(values.shape[:2], dtype=torch.bool))
            encoded[modality] = Encoded.of(self.network.towers[modality](values, mask))
        if isinstance(self.network, Embedder):
            return (self.network.embed(encoded),)
        return tuple(self.network.output_tokens(encoded))


def _graph_inputs(model: Model) -> dict[str, tuple[str, ...]]:
    """The modalities that each graph takes."""
    media = {
        modality_set: modalities_of(modality_set, model.spec.media)
        for modality_set in model.spec.modality_sets
    }
    return media if model.spec.language else {"text": ("text",), **media}


def _save_preprocessing(model: Model, modality: str, folder: Path) -> dict[str, Any]:
    files = folder / modality
    files.mkdir()
    settings = model.encoder(modality).save_preprocessing(files)
    if not any(files.iterdir()):
        files.rmdir()
    return {"encoder": model.spec.encoders[modality].name, **settings}


def _write_graph(graph: Graph, path: Path) -> dict[str, Any]:
    """Trace, save and check. Returns the types and shapes of the file's inputs and outputs."""
    import onnxruntime

    try:
        _trace(graph).save(path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        gap = torch.stack([_gap(graph, session, places) for places in CHECKED_BATCHES]).max()
    except Exception as error:  # The tracer, the converter and the runtime each raise their own types.
        if is_out_of_memory(error) or isinstance(error, OSError):
            raise
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModalignError(f"Cannot export {path.name}: {reason}") from error
    if not gap <= TOLERANCE:
        raise ModalignError(
            f"Cannot export {path.name}: ONNX Runtime differs from torch by {gap:.2g}, above {TOLERANCE:g}."
        )
    return {"inputs": _describe(session.get_inputs()), "outputs": _describe(session.get_outputs())}


def _trace(graph: Graph) -> Any:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass

    axes = graph.dynamic_axes()
    with torch.no_grad(), _quiet_exporter():
        program: Any = torch.onnx.export(
            graph,
            kwargs={"inputs": graph.example_batch(TRACED_BATCH)},
            dynamic_shapes={"inputs": axes},
            input_names=list(axes),
            output_names=graph.outputs,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    ClearMetadataAndDocStringPass()(program.model)  # Stack traces would carry local paths.
    NameFixPass()(program.model)  # An inner value may be named "embedding" too.
    return program


@torch.no_grad()
def _gap(graph: Graph, session: Any, places: tuple[int, ...]) -> Tensor:
    """The largest difference from torch, relative where values exceed 1."""
    batch = graph.example_batch(places)
    feed = {name: tensor.numpy() for name, tensor in batch.items()}
    actual = _real_values(*map(torch.from_numpy, session.run(None, feed)))
    expected = _real_values(*graph(batch))
    return (actual - expected).abs().max() / expected.abs().max().clamp(min=1)


def _real_values(values: Tensor, mask: Tensor | None = None) -> Tensor:
    return values if mask is None else values[mask]


def _describe(tensors: list[Any]) -> dict[str, Any]:
    return {tensor.name: {"type": tensor.type, "shape": tensor.shape} for tensor in tensors}


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter warns about its own internals. The check against torch is what counts."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
