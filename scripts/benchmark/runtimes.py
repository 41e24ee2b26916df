"""The ways in which a user who cares about speed would run a plain encoder."""

import copy
import os
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from scripts.benchmark.inputs import Setup

CALIBRATION_ITEMS = 64

type Runtime = Callable[..., Tensor]


def by_torch(model: nn.Module, setup: Setup, compiled: bool = False) -> Runtime:
    model = copy.deepcopy(model).to(setup.device, setup.dtype).eval().requires_grad_(False)
    forward = torch.compile(model, dynamic=False, options={"freezing": True}) if compiled else model

    @torch.no_grad()
    def run(*inputs: Tensor) -> Tensor:
        moved = (each.to(setup.device, setup.dtype if each.is_floating_point() else None) for each in inputs)
        return forward(*moved).float().cpu()

    return run


def by_exported_graph(
    model: nn.Module, sample: Sequence[Tensor], folder: Path, dtype: torch.dtype
) -> dict[str, Runtime]:
    """For the CPU, with a core for each batch. `sample` is a real batch: pixels, or ids and their mask."""
    if "ATEN_CPU_CAPABILITY" in os.environ:  # Both runtimes ignore a limit on the instruction set.
        return {}
    graph, varying = folder / "model.onnx", dict.fromkeys(range(len(sample)), torch.export.Dim.DYNAMIC)
    example = tuple(each[:3] for each in sample)
    torch.onnx.export(model.eval(), example, graph, dynamic_shapes=[varying] * len(sample), verbose=False)
    runtimes = {"ONNX Runtime": _by_onnx_runtime(graph)}
    runtimes["ONNX Runtime, int8"] = _by_onnx_runtime(_quantized(graph))
    if find_spec("openvino"):
        runtimes["OpenVINO"] = _by_openvino(graph, dtype)
    if find_spec("openvino") and find_spec("nncf"):
        runtimes["OpenVINO, int8"] = _by_openvino(_calibrated(graph, sample), dtype)
    return runtimes


def _by_onnx_runtime(graph: Path) -> Runtime:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph, options)
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: torch.from_numpy(
        session.run(None, dict(zip(names, map(Tensor.numpy, inputs), strict=True)))[0]
    )


def _quantized(graph: Path) -> Path:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model, target = onnx.load(graph), graph.with_name("int8.onnx")
    del model.graph.value_info[:]  # The quantizer's own inference of shapes conflicts with the exporter's.
    quantize_dynamic(model, target, op_types_to_quantize=["MatMul"], per_channel=True)
    return target


def _calibrated(graph: Path, sample: Sequence[Tensor]) -> Any:
    """NNCF's recipe for transformers, which includes SmoothQuant."""
    import nncf
    import openvino

    rows = [[each[row : row + 1].numpy() for each in sample] for row in range(len(sample[0]))]
    model = openvino.Core().read_model(graph)
    return nncf.quantize(
        model, nncf.Dataset(rows), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(rows)
    )


def _by_openvino(graph: Any, dtype: torch.dtype) -> Runtime:
    import openvino

    precision = "bf16" if dtype == torch.bfloat16 else "f32"
    options: dict[str, Any] = {"NUM_STREAMS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": precision}
    model = openvino.Core().compile_model(graph, "CPU", options)
    idle: list[Any] = [model.create_infer_request() for _ in range(torch.get_num_threads())]

    def run(*inputs: Tensor) -> Tensor:
        request = idle.pop()
        request.start_async([each.numpy() for each in inputs])
        request.wait()
        output = torch.tensor(request.get_output_tensor(0).data)
        idle.append(request)
        return output

    return run
