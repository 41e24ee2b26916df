"""Faster float32 matrix products for frozen layers on x86 CPUs.

torch sends them to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, also inside
torch, uses whatever the processor has.
"""

from typing import Any

import torch
from torch import Tensor, nn

MIN_ROWS = 64  # Below this, setting up a oneDNN kernel costs more than it saves.


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = context.saved_tensors
        return torch.ops.mkldnn._linear_pointwise(gradients[0], weight.T, None, "none", [], ""), None, None


class OneDnnLinear(nn.Linear):
    """An `nn.Linear` that takes the oneDNN kernel while it is frozen, float32 and on the CPU."""

    def forward(self, input: Tensor) -> Tensor:
        if (
            torch.compiler.is_compiling()
            or torch.is_autocast_enabled("cpu")
            or input.dtype != torch.float32
            or not input.is_cpu
            or input.numel() < MIN_ROWS * self.in_features
            or any(parameter.requires_grad for parameter in self.parameters())
        ):
            return super().forward(input)
        return _FrozenProduct.apply(input, self.weight, self.bias)


def accelerate(module: nn.Module) -> None:
    """Give the linear layers of `module` the faster kernel, in place. Weights and their names stay."""
    if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512":
        for layer in module.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = OneDnnLinear
