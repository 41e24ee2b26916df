"""Faster matrix products for frozen layers on x86 CPUs.

torch sends float32 ones to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, also inside
torch, uses whatever the processor has.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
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
    """An `nn.Linear` that takes the oneDNN kernel while it is frozen and on the CPU."""

    def forward(self, input: Tensor) -> Tensor:
        if not self._suits(input):
            return super().forward(input)
        if not input.requires_grad:
            return torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "none", [], "")
        if input.dtype == torch.float32:
            return _FrozenProduct.apply(input, self.weight, self.bias)
        return super().forward(input)

    def _suits(self, input: Tensor) -> bool:
        return (
            not torch.compiler.is_compiling()
            and not torch.is_autocast_enabled("cpu")
            and input.is_cpu
            and (input.dtype == torch.float32 or (input.dtype == torch.bfloat16 and _has_bfloat16_kernels()))
            and input.numel() >= MIN_ROWS * self.in_features
            and not any(parameter.requires_grad for parameter in self.parameters())
        )


class OneDnnLinearGelu(OneDnnLinear):
    """The same, followed by the tanh form of GELU, which takes torch a third as long as the product."""

    def forward(self, input: Tensor) -> Tensor:
        if self._suits(input) and not input.requires_grad:
            return torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "gelu", [], "tanh")
        return F.gelu(super().forward(input), approximate="tanh")


@cache
def _has_bfloat16_kernels() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def accelerate(module: nn.Module) -> None:
    """Give the linear layers of `module` the faster kernel, in place. Weights and their names stay."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = OneDnnLinear
    block: Any
    for block in module.modules():
        if type(block).__name__ == "SiglipMLP" and block.config.hidden_act == "gelu_pytorch_tanh":
            block.fc1.__class__, block.activation_fn = OneDnnLinearGelu, nn.Identity()
