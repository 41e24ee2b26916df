"""The ways in which a user who cares about speed would run a plain encoder."""

import copy
import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from scripts.benchmark.inputs import Setup

Runtime = Callable[..., Tensor]


def by_torch(model: nn.Module, setup: Setup, compiled: bool = False) -> Runtime:
    model = copy.deepcopy(model).to(setup.device, setup.dtype).eval().requires_grad_(False)
    forward = torch.compile(model, dynamic=False, options={"freezing": True}) if compiled else model

    @torch.no_grad()
    def run(*inputs: Tensor) -> Tensor:
        moved = (each.to(setup.device, setup.dtype if each.is_floating_point() else None) for each in inputs)
        return forward(*moved).float().cpu()

    return run


def by_exported_graph(
    model: nn.Module, example: Sequence[Tensor], axes: int, setup: Setup
) -> dict[str, Runtime]:
    """For the CPU, with a core for each batch. The first `axes` of each input may vary in size."""
    # Neither runtime heeds a limit on the instruction set.
    if setup.device.type != "cpu" or "ATEN_CPU_CAPABILITY" in os.environ:
        return {}
    graph, varying = setup.folder / "model.onnx", dict.fromkeys(range(axes), torch.export.Dim.DYNAMIC)
    torch.onnx.export(
        model.eval(), tuple(example), graph, dynamic_shapes=[varying] * len(example), verbose=False
    )
    runtimes = {"OpenVINO": _by_openvino(graph, setup)} if importlib.util.find_spec("openvino") else {}
    runtimes["ONNX Runtime"] = _by_onnx_runtime(graph)
    runtimes["ONNX Runtime, int8"] = _by_onnx_runtime(_quantized(graph))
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


def _by_openvino(graph: Path, setup: Setup) -> Runtime:
    import openvino

    precision = "bf16" if setup.dtype == torch.bfloat16 else "f32"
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
