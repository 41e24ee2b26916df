"""Faster kernels for frozen models on x86 CPUs, and every use of a private interface of a library.

torch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, also inside
torch, uses whatever the processor has. A model keeps a faster kernel only if a trial with it gives the
plain result, so an unusual model or a changed interface costs speed and nothing else.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cache, cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

MIN_ROWS = 64  # Below this, setting up a oneDNN kernel costs more than it saves.
SOFTMAX_BLOCK = 32  # torch's softmax takes twice as long on short rows whose length is no multiple of this.
SHORT_ROW = 4 * SOFTMAX_BLOCK
CACHED_SCORES = 2**19  # So many attention scores stay in a core's cache.
BATCHED_PRODUCTS = "modalign_batched_products"
# Relative to a result's norm. Rounding in another order grows from layer to layer.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.15}
TRIAL_IDS = [[4, 5, 6, 7]]
# Blocks that put a linear layer's output straight through their activation, with the names of both.
FEED_FORWARD_PARTS = {
    "SiglipMLP": ("fc1", "activation_fn"),
    "Dinov2MLP": ("fc1", "activation_fn"),
    "BertIntermediate": ("dense", "intermediate_act_fn"),
}
GELU_APPROXIMATIONS = {"GELUActivation": "none", "GELUTanh": "tanh"}

type Trial = Callable[[], Sequence[Tensor]]
type FastPath = Callable[[Any, ExitStack], None]


def accelerate(model: Any, trial: Trial | None = None, expected: Sequence[Tensor] | None = None) -> None:
    """Give `model` the faster kernels that it proves to work with, in place. Weights and their names stay.

    Args:
        model: A module in eval mode.
        trial: Runs the model on a small input. Without one, it must be a transformers language
            model, whose logits are compared, and their gradients with respect to the embeddings.
        expected: What `trial` gives now, if that is known already.
    """
    weight = next(model.parameters(), None)
    if weight is None or not weight.is_cpu or weight.dtype not in TOLERANCES:
        return
    paths: list[FastPath] = [_use_onednn] if _onednn_is_faster(weight.dtype) else []
    if trial and _has_fused_attention(model) and _fused_attention_is_slow(weight.dtype):
        paths.append(_use_batched_products)
    trial = trial or partial(_language_trial, model)
    if not paths or not (expected := expected or _attempt(trial)):
        return
    for chosen in [paths] if len(paths) == 1 else [paths, *([path] for path in paths)]:
        with ExitStack() as undo:
            if agree(_attempt(partial(_try_paths, model, chosen, undo, trial)), expected, weight.dtype):
                undo.pop_all()
                return


def _try_paths(model: nn.Module, paths: list[FastPath], undo: ExitStack, trial: Trial) -> Sequence[Tensor]:
    for path in paths:
        path(model, undo)
    with ExitStack() as afterwards:
        for layer in model.modules():
            if isinstance(layer, OneDnnLinear):  # A small trial must take the kernel too.
                _replace(layer, "min_rows", 1, afterwards)
        return trial()


def _attempt(trial: Trial) -> Sequence[Tensor]:
    """The trial's results, or none if it fails."""
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            return trial()
    except Exception:  # A model's own code can raise anything.
        return []


def agree(actual: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """Whether they differ by no more than rounding in `dtype` explains."""
    return [each.shape for each in actual] == [each.shape for each in expected] and all(
        (ours.float() - plain.float()).norm() <= TOLERANCES[dtype] * plain.float().norm()
        for ours, plain in zip(actual, expected, strict=True)
    )


def _language_trial(model: Any) -> list[Tensor]:
    ids, embedded = torch.tensor(TRIAL_IDS), []
    inputs = {"input_ids": ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})}

    def track(module: nn.Module, arguments: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()  # The model may change it in place.

    # Only float32 layers take the kernel where a gradient flows.
    if all(weight.dtype != torch.float32 for weight in model.parameters()):
        return [model(**inputs, use_cache=False).logits]
    with ExitStack() as hooks, torch.enable_grad():
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(track))
        logits = model(**inputs, use_cache=False).logits
        loss = F.cross_entropy(logits[0, -ids.shape[1] :].float(), ids[0].flip(0))
        return [logits.detach(), *torch.autograd.grad(loss, embedded, materialize_grads=True)]


def _replace(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _use_onednn(model: nn.Module, undo: ExitStack) -> None:
    module: Any
    for module in model.modules():
        if type(module) is nn.Linear:
            _replace(module, "__class__", OneDnnLinear, undo)
    for module in model.modules():
        if names := FEED_FORWARD_PARTS.get(type(module).__name__):
            linear, activation = (getattr(module, name, None) for name in names)
            if type(linear) is OneDnnLinear and (gelu := GELU_APPROXIMATIONS.get(type(activation).__name__)):
                _replace(linear, "gelu", gelu, undo)
                _replace(module, names[1], nn.Identity(), undo)


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, gelu: str | None = None) -> Tensor:
    activation, algorithm = ("gelu", gelu) if gelu else ("none", "")
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, activation, [], algorithm)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        # The kernel returns a view, which autograd would not let a model change in place.
        return _onednn_linear(inputs, weight, bias).detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = context.saved_tensors
        return _FrozenProduct.apply(gradients[0], weight.T, None), None, None


class OneDnnLinear(nn.Linear):
    """An `nn.Linear` that takes the oneDNN kernel while it is frozen and on the CPU.

    With `gelu`, which is `F.gelu`'s `approximate`, the kernel applies that too, in a third of torch's time.
    """

    min_rows = MIN_ROWS
    gelu: str | None = None

    def forward(self, input: Tensor) -> Tensor:
        suits = self._suits(input) and _onednn_is_faster(input.dtype)
        if suits and not input.requires_grad:
            return _onednn_linear(input, self.weight, self.bias, self.gelu)
        if suits and input.dtype == torch.float32:
            return self._activate(_FrozenProduct.apply(input, self.weight, self.bias))
        return self._activate(super().forward(input))

    def _activate(self, output: Tensor) -> Tensor:
        return F.gelu(output, approximate=self.gelu) if self.gelu else output

    def _suits(self, input: Tensor) -> bool:
        return (
            not torch.compiler.is_compiling()
            and not torch.is_autocast_enabled("cpu")
            and input.is_cpu
            and input.dtype == self.weight.dtype
            and (input.dtype == torch.float32 or (input.dtype == torch.bfloat16 and _has_bfloat16_kernels()))
            and input.numel() >= self.min_rows * self.in_features
            and not any(parameter.requires_grad for parameter in self.parameters())
        )


class FrozenLinear:
    """A constant linear map. oneDNN would otherwise lay its weight out again for every product."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.bias = bias
        self.weight = weight
        has_kernel = weight.dtype == torch.float32 or (
            weight.dtype == torch.bfloat16 and _has_bfloat16_kernels()
        )
        if weight.is_cpu and has_kernel and _has_x86_kernels():
            self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 512)

    def __call__(self, inputs: Tensor) -> Tensor:
        linear = _onednn_linear if self.weight.is_mkldnn else F.linear
        return linear(inputs, self.weight, self.bias)

    @cached_property
    def transposed(self) -> FrozenLinear:
        return FrozenLinear((self.weight.to_dense() if self.weight.is_mkldnn else self.weight).T)


class HalfWeightLinear:
    """A constant linear map in float32, whose weight is kept in float16: few rows wait on memory alone."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)

    def __call__(self, inputs: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(inputs, self.packed)


@cache
def has_half_weight_kernels() -> bool:
    """They are FBGEMM's, for x86."""
    weight = torch.arange(64.0).view(8, 8)
    return agree(_attempt(lambda: [HalfWeightLinear(weight)(weight)]), [weight @ weight.T], torch.float32)


class IntegerLinear:
    """(uint8 codes - `zero_point`) @ int8 `weight`.T, summed exactly, times each output's float32 scale."""

    def __init__(self, weight: Tensor, scales: Tensor, zero_point: int) -> None:
        self.weight = torch.ops.onednn.qlinear_prepack(weight, None)
        self.scales, self.weight_zero_points = scales, torch.zeros(len(weight), dtype=torch.long)
        self.offsets = -zero_point * scales * weight.sum(1, dtype=torch.int32)

    def __call__(self, codes: Tensor) -> Tensor:
        weight = self.weight, self.scales, self.weight_zero_points
        return torch.ops.onednn.qlinear_pointwise(
            codes, 1.0, 0, *weight, self.offsets, 1.0, 0, torch.float32, "none", [], ""
        )


@cache
def has_int8_kernels() -> bool:
    """Whether `FrozenLinear` works, and `IntegerLinear` is exact while neighbouring weights sum to 128."""
    weight = torch.tensor([1, 127, 127, 1], dtype=torch.int8).repeat(64, 16)
    codes = torch.full((8, 64), 255, dtype=torch.uint8)

    def trial() -> list[Tensor]:
        return [
            IntegerLinear(weight, torch.ones(64), 128)(codes),
            FrozenLinear(weight.float())(codes - 128.0),
        ]

    expected = (codes - 128.0) @ weight.float().T
    return _has_x86_kernels() and agree(_attempt(trial), [expected, expected], torch.float32)


def weight_state(weight: Tensor) -> tuple[int, int]:
    """Changes whenever `weight` is replaced or written to."""
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


def current_weight_name(model: Any, name: str) -> str:
    """What `model` calls a weight that an earlier version of transformers called `name`."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    return rename_source_key(name, renamings, [])[0]


def _use_batched_products(model: Any, undo: ExitStack) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import eager_mask

    AttentionInterface.register(BATCHED_PRODUCTS, _attend_by_batched_products)
    AttentionMaskInterface.register(BATCHED_PRODUCTS, eager_mask)
    undo.callback(model.set_attn_implementation, "sdpa")
    model.set_attn_implementation(BATCHED_PRODUCTS)


def _attend_by_batched_products(
    module: nn.Module | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    if key.shape[1] != query.shape[1] or extras.get("position_bias") is not None:  # Grouped heads; T5.
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=scaling, **extras)
    items, heads, length, width = key.shape
    query, bias = query * (scaling or width**-0.5), attention_mask
    if gap := -length % SOFTMAX_BLOCK if length < SHORT_ROW else 0:
        key, value = (F.pad(each, (0, 0, 0, gap)) for each in (key, value))
        bias = query.new_zeros(1, 1, query.shape[2], length) if bias is None else bias
        bias = F.pad(bias, (0, gap), value=-torch.inf)
    step = max(CACHED_SCORES // (heads * query.shape[2] * (length + gap)), 1)
    attended = query.new_empty(items, query.shape[2], heads, value.shape[3])
    for block in (slice(start, start + step) for start in range(0, items, step)):
        scores = query[block].contiguous() @ key[block].contiguous().mT
        if bias is not None:
            scores += bias.expand(items, -1, -1, -1)[block]
        attended[block] = (scores.softmax(-1) @ value[block].contiguous()).transpose(1, 2)
    return attended, None


def attend_unmasked(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Each [B, H, N, E] -> [B, N, H, E], by the kernel that `accelerate` gives an encoder."""
    if _fused_attention_is_slow(query.dtype):
        return _attend_by_batched_products(None, query, key, value, None)[0]
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2)


def _has_fused_attention(model: Any) -> bool:
    kernel = getattr(getattr(model, "config", None), "_attn_implementation", None)
    return kernel == "sdpa" and model.is_backend_compatible()


def attention_for_any_shape() -> AbstractContextManager[None]:
    """Fused attention without cuDNN's kernel, which is planned anew for each length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def choose_language_attention(model: Any) -> None:
    """Fused on a GPU, unless the model caps its scores, which that kernel would leave out."""
    caps = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    if model._supports_sdpa and model.is_backend_compatible() and not caps:
        model.set_attn_implementation("sdpa" if model.device.type == "cuda" else "eager")


def forget_attention_kernel(config: Any) -> None:
    """A transformers config may name a kernel to download and run."""
    config._attn_implementation = None


def _fused_attention_is_slow(dtype: torch.dtype) -> bool:
    """On a CPU without AMX, two batched bfloat16 products take half the time of the fused kernel."""
    return dtype == torch.bfloat16 and not torch.cpu.get_capabilities().get("amx_tile")


def _onednn_capability() -> str | None:
    return torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else None


def _has_x86_kernels() -> bool:
    return _onednn_capability() in ("AVX2", "AVX512")


def _onednn_is_faster(dtype: torch.dtype) -> bool:
    """For a weight in torch's own layout. With AVX2 alone, an encoder takes a fifth less time by MKL."""
    return _onednn_capability() == "AVX512" and (dtype == torch.float32 or _has_bfloat16_kernels())


def cpu_has_bfloat16() -> bool:
    """Whether it has the instructions. This honours ATEN_CPU_CAPABILITY and ONEDNN_MAX_CPU_ISA."""
    return torch.cpu.get_capabilities().get("avx512_bf16", False) and _onednn_is_faster(torch.bfloat16)


@cache
def _has_bfloat16_kernels() -> bool:
    """False also where torch no longer has that private function."""
    return (
        hasattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported")
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
