"""From a `Graph` to an ONNX file that is known to agree with it."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from modalign.errors import ModalignError, is_out_of_memory
from modalign.exporting.graph import Graph

OPSET = 20
TOLERANCE = 1e-4
# Places among the examples. The checks differ from the trace in both batch size and length.
TRACED_BATCH = (1, 2)
CHECKED_BATCHES = ((0,), (1, 0, 1), (0, 2))


def write_graph(graph: Graph, path: Path) -> dict[str, Any]:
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
def _gap(graph: Graph, session: Any, places: tuple[int, ...]) -> torch.Tensor:
    """The largest difference from torch, relative where values exceed 1."""
    batch = graph.example_batch(places)
    feed = {name: tensor.numpy() for name, tensor in batch.items()}
    actual = _real_values(*map(torch.from_numpy, session.run(None, feed)))
    expected = _real_values(*graph(batch))
    return (actual - expected).abs().max() / expected.abs().max().clamp(min=1)


def _real_values(values: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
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
