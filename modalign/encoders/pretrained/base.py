"""What the wrappers of pretrained models share: loading, freezing, precision and cache identity."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask

from modalign.encoders.base import Encoder
from modalign.encoders.hub import Checkpoint
from modalign.hardware import compute_dtype
from modalign.kernels import accelerate

BATCHED_PRODUCTS = "modalign_batched_products"


class PretrainedEncoder(Encoder):
    """Frozen, its weights are held in the compute precision. Trainable, they are float32."""

    pretrained = True
    thread_safe = True

    def __init__(self, checkpoint: Checkpoint, precision: str, device: torch.device, frozen: bool) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        self.precision = precision
        self.model = self.load_model(compute_dtype(precision if frozen else "float32", device))
        self.model.requires_grad_(not frozen)
        # Only tokens are used, and a pooler's weights may have been left random.
        if any(name.startswith("pooler.") for name, _ in self.model.named_parameters()):
            self.model.pooler = None
        accelerate(self.model)
        fused = self.model.config._attn_implementation == "sdpa" and self.model.is_backend_compatible()
        if fused and _flash_attention_is_slow(device, self.model.dtype):
            self.model.set_attn_implementation(BATCHED_PRODUCTS)
        self.to(device).eval()
        with torch.no_grad():
            self.probe()

    def load_model(self, dtype: torch.dtype) -> Any:
        """Load the model and its preprocessing, and set `width`."""
        raise NotImplementedError

    def probe(self) -> None:
        """Run the loaded model once, to settle what its config leaves open."""

    def preprocessing(self) -> dict[str, Any]:
        """Settings of `prepare` that the checkpoint's files do not fix."""
        return {}

    def cache_identity(self) -> dict[str, Any]:
        return {
            "encoder": self.checkpoint.name,
            "revision": self.checkpoint.revision,
            "modality": self.modality,
            "precision": str(self.model.dtype).removeprefix("torch."),
            "trainable": self.trainable,
            **self.preprocessing(),
        }

    def train(self, mode: bool = True) -> Self:
        """A frozen model never uses dropout."""
        return super().train(mode and self.trainable)


def _flash_attention_is_slow(device: torch.device, dtype: torch.dtype) -> bool:
    """On a CPU without AMX, two batched bfloat16 products take half the time of the fused kernel."""
    return device.type == "cpu" and dtype == torch.bfloat16 and not torch.cpu._is_amx_tile_supported()


def _attend_by_batched_products(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    if key.shape[1] != query.shape[1] or extras.get("position_bias") is not None:  # Grouped heads; T5.
        return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=scaling, **extras)
    scores = (query * (scaling or query.shape[-1] ** -0.5)) @ key.mT
    if attention_mask is not None:
        scores += attention_mask
    return (scores.softmax(-1) @ value).transpose(1, 2).contiguous(), None


AttentionInterface.register(BATCHED_PRODUCTS, _attend_by_batched_products)
AttentionMaskInterface.register(BATCHED_PRODUCTS, eager_mask)
