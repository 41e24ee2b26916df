"""Linear layers in 8-bit integers, for x86 processors that have no bfloat16 instructions.

A few channels of a transformer are far larger than the rest, which is what spoils plain int8. A Hadamard
rotation of inputs and weights spreads them over their block, and leaves the product as it is (as in QuaRot,
Ashkboos and others, 2024). With a scale for each token as well, nothing is clipped or calibrated.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from modalign.hardware import compute_dtype
from modalign.kernels import FrozenLinear, IntegerLinear, OneDnnLinear, has_int8_kernels, weight_state

# Those that scripts/measure_precision.py has shown to keep their scores. See docs/speed.md.
INT8_BY_DEFAULT = (
    "facebook/dinov2-small",
    "facebook/dinov2-base",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "google/siglip2-base-patch16-224",
)
BLOCK = 16
HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 4) / BLOCK**0.5
TOP, ZERO_POINT = 127, 128
ROUNDER = 2.0**23  # Added to a float32, it leaves the nearest whole number in the low bits.


def uses_int8(name: str, precision: str, device: torch.device, asked: bool | None) -> bool:
    """`asked` is the encoder's option `int8`. A precision that is named goes before it."""
    if asked is None:
        asked = name in INT8_BY_DEFAULT and compute_dtype(precision, device) == torch.float32
    return asked and precision == "auto" and device.type == "cpu" and has_int8_kernels()


class Int8Product:
    """A constant linear map from float32 to float32. Its input's width is a multiple of `BLOCK`."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.bias = bias
        self.rotation = FrozenLinear(HADAMARD)
        weight = self._rotate(weight)
        # AVX2 adds two neighbouring products in 16 bits, so their weights must also fit together.
        peaks = torch.maximum(_peaks(weight), _peaks(weight[:, 0::2] + weight[:, 1::2]))
        steps = weight.mul_(TOP / peaks).round_()
        self.integers = IntegerLinear(steps.to(torch.int8), peaks[:, 0] / TOP**2, ZERO_POINT)

    def __call__(self, inputs: Tensor) -> Tensor:
        rotated = self._rotate(inputs)
        peaks = _peaks(rotated)
        codes = rotated.mul_(TOP / peaks).add_(ROUNDER + ZERO_POINT).view(torch.int32).to(torch.uint8)
        outputs = self.integers(codes).mul_(peaks)
        return outputs if self.bias is None else outputs.add_(self.bias)

    def _rotate(self, values: Tensor) -> Tensor:
        return self.rotation(values.reshape(-1, BLOCK)).view(values.shape)


def _peaks(values: Tensor) -> Tensor:
    """Each row's largest magnitude, above zero."""
    return torch.maximum(values.amax(-1, keepdim=True), -values.amin(-1, keepdim=True)).clamp_(min=1e-30)


class Int8Linear(OneDnnLinear):
    """It keeps its float32 weights, and goes back to them for a gradient, another device or an export."""

    _product: tuple[object, Int8Product] | None = None

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad or input.dtype != torch.float32 or not self._suits(input):
            return super().forward(input)
        state = [weight_state(parameter) for parameter in self.parameters()]
        if self._product is None or self._product[0] != state:
            self._product = state, Int8Product(self.weight, self.bias)
        return self._activate(self._product[1](input))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_product": None}  # oneDNN's weights cannot be copied.


def convert_to_int8(model: nn.Module, float_layers: int) -> bool:
    """Convert a model's stack of layers, past the first `float_layers`. Say whether any was."""
    stacks = (each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential))
    stack = next((list(each) for each in stacks if _convertible(each)), [])
    linears = [linear for layer in stack[float_layers:] for linear in _convertible(layer)]
    for linear in linears:
        linear.__class__ = Int8Linear
        linear.min_rows = 1  # An input gets the same numbers alone as in a batch.
    return bool(linears)


def _convertible(module: nn.Module) -> list[Any]:
    plain: list[Any] = [each for each in module.modules() if type(each) in (nn.Linear, OneDnnLinear)]
    return [each for each in plain if each.in_features % BLOCK == 0]
