"""Pretrained picture encoders: ViT, DINOv2, timm backbones, and CLIP's and SigLIP's towers."""

from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from modalign.datasets import load_image
from modalign.encoders.pretrained.base import PretrainedEncoder
from modalign.encoders.tokens import Tokens
from modalign.errors import import_extra

DECODE_MARGIN = 2  # A JPEG is decoded at no less than this times the size that it is resized to.
MAX_CROPPED_ASPECT = 8


class PretrainedVision(PretrainedEncoder):
    """Gives any class and register tokens, then the patch grid row by row."""

    modality = "image"
    batch_elements = 4 * 3 * 224 * 224

    def load_model(self, dtype: torch.dtype) -> Any:
        self.processor = self.checkpoint.load(transformers.AutoImageProcessor)
        self.side, self.crops = self.read_geometry()
        # Asking for float32 asks for the reference result, so it decodes in full.
        self.decode_side = None if self.precision == "float32" else DECODE_MARGIN * self.side
        return self.load_tower(dtype)

    def read_geometry(self) -> tuple[int, bool]:
        """The side that pictures are resized to, and whether their middle is then cropped."""
        sides = [side for side in dict(self.processor.size).values() if side]
        return max(sides), len(sides) == 1

    def load_tower(self, dtype: torch.dtype) -> Any:
        model = self.checkpoint.model(transformers.AutoModel, dtype)
        self.width = getattr(model.config, "hidden_size", None) or model.config.hidden_sizes[-1]
        return model

    def preprocessing(self) -> dict[str, Any]:
        return {"decode_side": self.decode_side}

    def prepare(self, raw: Any) -> Tensor:
        picture = load_image(raw, min_side=self.decode_side)
        if self.crops:
            picture = _middle_of_strip(picture)
        return self.processor([picture], return_tensors="pt")["pixel_values"][0]

    def save_preprocessing(self, folder: Path) -> dict[str, Any]:
        self.processor.save_pretrained(folder)
        return {"kind": "image-processor", "max_aspect": MAX_CROPPED_ASPECT if self.crops else None}

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Normalised pixels [B, 3, height, width] -> Tokens [B, N, D]."""
        return Tokens.unmasked(self.tokens_of(self.model(pixel_values=inputs.to(self.model.dtype))).float())

    def tokens_of(self, output: Any) -> Tensor:
        hidden = output.last_hidden_state
        if hidden.dim() == 3:
            return hidden
        return hidden.flatten(2).mT if hidden.shape[1] == self.width else hidden.flatten(1, 2)


def _middle_of_strip(picture: Image.Image) -> Image.Image:
    """Resizing a thin strip by its short side would take gigabytes, for ends that are then cropped."""
    width, height = (min(side, MAX_CROPPED_ASPECT * min(picture.size)) for side in picture.size)
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    return (
        picture if (width, height) == picture.size else picture.crop((left, top, left + width, top + height))
    )


class TimmVision(PretrainedVision):
    def load_model(self, dtype: torch.dtype) -> Any:
        import_extra("timm", "timm")
        return super().load_model(dtype)

    def read_geometry(self) -> tuple[int, bool]:
        data = self.processor.data_config
        return round(max(data["input_size"]) / data["crop_pct"]), data["crop_mode"] == "center"

    def save_preprocessing(self, folder: Path) -> dict[str, Any]:
        self.model.config.save_pretrained(folder)  # timm's processor is read from the model's config.
        return {**super().save_preprocessing(folder), **self.processor.data_config}

    def load_tower(self, dtype: torch.dtype) -> Any:
        model = self.checkpoint.model(transformers.TimmWrapperModel, dtype)
        self.width = model.timm_model.num_features
        return model


class MaskedAutoencoderVision(PretrainedVision):
    """Left alone, MAE would drop most patches and shuffle the rest."""

    def load_tower(self, dtype: torch.dtype) -> Any:
        model = super().load_tower(dtype)
        model.config.mask_ratio = 0.0
        return model

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Normalised pixels [B, 3, height, width] -> Tokens [B, N, D]."""
        patches = self.model.embeddings.patch_embeddings.num_patches
        order = torch.arange(patches, device=inputs.device).float().expand(inputs.shape[0], -1)
        return Tokens.unmasked(self.model(inputs.to(self.model.dtype), noise=order).last_hidden_state.float())


def _tokens_first_in_memory(head: Any, inputs: tuple[Tensor]) -> Tensor:
    """Given another layout, torch's frozen attention layer copies its weights once for each token."""
    return inputs[0].transpose(0, 1).contiguous().transpose(0, 1)


class SiglipVision(PretrainedVision):
    aligned = True

    def load_tower(self, dtype: torch.dtype) -> Any:
        whole = self.checkpoint.config()
        config = getattr(whole, "vision_config", whole)
        self.width = config.hidden_size
        model = self.checkpoint.model(transformers.SiglipVisionModel, dtype, config=config)
        getattr(model, "vision_model", model).head.register_forward_pre_hook(_tokens_first_in_memory)
        return model

    def tokens_of(self, output: Any) -> Tensor:
        return torch.cat([output.pooler_output[:, None], output.last_hidden_state], 1)


class ClipVision(PretrainedVision):
    aligned = True

    def load_tower(self, dtype: torch.dtype) -> Any:
        whole = self.checkpoint.config()
        config = getattr(whole, "vision_config", whole)
        config.projection_dim = self.width = whole.projection_dim
        return self.checkpoint.model(transformers.CLIPVisionModelWithProjection, dtype, config=config)

    def tokens_of(self, output: Any) -> Tensor:
        return self.model.visual_projection(self.model.vision_model.post_layernorm(output.last_hidden_state))
