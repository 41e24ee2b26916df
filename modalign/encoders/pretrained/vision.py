"""Pretrained picture encoders: ViT, DINOv2, timm backbones, and CLIP's and SigLIP's towers."""

import copy
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from modalign.datasets import load_image
from modalign.encoders.pretrained.base import PretrainedEncoder, only_set, side_by_side
from modalign.encoders.tokens import Layout, Tokens
from modalign.errors import ModalignError, import_extra
from modalign.registry import parameters_of

DECODE_MARGIN = 2  # A JPEG is decoded at no less than this times the size that it is resized to.
MAX_CROPPED_ASPECT = 8
MAX_SIDE = 4096  # Some processors state a number of pixels in place of a side.
LEADING_TOKEN_WEIGHTS = re.compile(
    r"\b(cls_token|class_embedding|distillation_token|register_tokens|reg_token)$"
)


class PretrainedVision(PretrainedEncoder):
    """Gives any class and register tokens, then the patch grid row by row.

    The whole picture is resized to the tower's input. With `crop`, the checkpoint's own processor
    decides, which usually keeps only the middle. `image_size`, a side or (height, width), sets another input.
    """

    modality = "image"
    batch_elements = 4 * 3 * 224 * 224

    def __init__(
        self,
        *arguments: Any,
        crop: bool = False,
        image_size: int | Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        if crop and image_size is not None:
            raise ModalignError("crop follows the checkpoint's processor, so it cannot go with image_size.")
        self.crop = crop
        self.image_size = None if image_size is None else _height_and_width(image_size)
        super().__init__(*arguments, **options)

    def load_model(self, dtype: torch.dtype) -> Any:
        self.processor = self.checkpoint.load(transformers.AutoImageProcessor)
        side, self.cuts_strips = self.read_geometry()
        self._try_processor(side)
        if self.image_size:
            side, self.input_size, self.resizes_first = max(self.image_size), self.image_size, True
        # Asking for float32 asks for the reference result, so it decodes in full.
        self.decode_side = None if self.precision == "float32" else DECODE_MARGIN * side
        model = self.load_tower(dtype)
        self.run_options = self.adapt_to_size(model) if self.image_size else {}
        return model

    def adapt_to_size(self, model: Any) -> dict[str, Any]:
        """Prepare for another input size, and return what the model's `forward` needs for it."""
        patch = getattr(model.config, "patch_size", None)
        if isinstance(patch, int) and any(side % patch for side in self.input_size):
            raise ModalignError(f"Patches of {patch} pixels do not tile a picture of {self.input_size}.")
        interpolates = "interpolate_pos_encoding" in parameters_of(model.forward)
        return only_set(interpolate_pos_encoding=interpolates)

    def read_geometry(self) -> tuple[int, bool]:
        """The side that the processor resizes to, and whether that is a picture's shorter side."""
        sides = [side for side in dict(self.processor.size or {}).values() if side]
        if not sides or max(sides) > MAX_SIDE:
            raise ValueError("its processor gives pictures no fixed size")
        return max(sides), len(sides) == 1

    def _try_processor(self, side: int) -> None:
        """Processors crop under many different settings, so see whether this one keeps the corners."""
        blanks = [Image.new("RGB", size) for size in ((side, side), (2 * side, side), (side, 2 * side))]
        square, *oblongs = (self._process(blank) for blank in blanks)
        if square.dim() != 3:
            raise ValueError("its processor cuts pictures into tiles or patches")
        for blank in blanks:
            blank.paste("white", (0, 0, 2, 2))
        crops = any(map(torch.equal, oblongs, map(self._process, blanks[1:]), strict=True))
        self.input_size = tuple(square.shape[1:])
        self.keeps_aspect = any(oblong.shape != square.shape for oblong in oblongs)
        self.resizes_first = not self.crop and (crops or self.keeps_aspect)

    def load_tower(self, dtype: torch.dtype) -> Any:
        return self.checkpoint.model(transformers.AutoModel, dtype)

    def try_out(self, batch: Tokens) -> Tokens:
        """The grid is a feature map of the model at this input size, and must account for every token."""
        grids: list[tuple[int, int]] = []

        def record(module: nn.Module, inputs: Any, output: Tensor) -> None:
            grids.append((output.shape[2], output.shape[3]))

        with ExitStack() as hooks:
            for module in self.model.modules():
                if isinstance(module, nn.Conv2d):
                    hooks.enter_context(module.register_forward_hook(record))
            tokens = self.forward(*batch)
        leading, count = self.count_leading(), tokens.values.shape[1]
        grids = [merged for grid in reversed(grids) for merged in _halvings(grid)]
        # Some models, such as CvT, keep their class token out of the hidden state.
        layouts = [Layout(first, grid) for first in (leading, 0) for grid in grids]
        # A detector's decoder gives queries, which lie on no grid.
        fixed = (self.resizes_first or not self.keeps_aspect) and not self.model.config.is_encoder_decoder
        self.layout = next((each for each in layouts if fixed and each.count == count), Layout(leading))
        return tokens

    def count_leading(self) -> int:
        """Class, distillation and register tokens: each is a learned vector."""
        if self.model.config.model_type == "dinov3_convnext":  # It leads with the mean of its grid.
            return 0 if self.layers else 1
        return sum(
            weight.numel() // weight.shape[-1]
            for name, weight in self.model.named_parameters()
            if LEADING_TOKEN_WEIGHTS.search(name)
        )

    def preprocessing(self) -> dict[str, Any]:
        return {"decode_side": self.decode_side, "crop": self.crop, **only_set(image_size=self.image_size)}

    def settings(self) -> dict[str, Any]:
        return {"crop": self.crop}

    def prepare(self, raw: Any) -> Tensor:
        picture = load_image(raw, min_side=self.decode_side)
        if self.resizes_first:
            height, width = self.input_size
            return self.normalise(picture.resize((width, height), self.resample))
        return self._process(_middle_of_strip(picture) if self.crop and self.cuts_strips else picture)

    @property
    def resample(self) -> Image.Resampling:
        return Image.Resampling(self.processor.resample)

    def normalise(self, resized: Image.Image) -> Tensor:
        """The processor's steps that follow resizing and cropping."""
        return self._process(resized, do_resize=False, do_center_crop=False)

    def _process(self, picture: Image.Image, **steps: bool) -> Tensor:
        return self.processor([picture], return_tensors="pt", **steps)["pixel_values"][0]

    def save_preprocessing(self, folder: Path) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "kind": "image-processor",
            "max_aspect": MAX_CROPPED_ASPECT if self.crop and self.cuts_strips else None,
        }
        if self.resizes_first:
            settings |= {"size": list(self.input_size), "resample": self.resample.name.lower()}
        return {**self.save_processor(folder), **settings}

    def save_processor(self, folder: Path) -> dict[str, Any]:
        """Save a processor that does what `prepare` does, and return any settings that its files lack."""
        kind, settings = type(self.processor), self.processor.to_dict()
        if self.resizes_first:
            if "crop_pct" in settings:  # ConvNeXt's and PoolFormer's crop as a part of resizing.
                kind = transformers.ViTImageProcessor
            size = dict(zip(("height", "width"), self.input_size, strict=True))
            settings |= {"size": size, "do_resize": True, "do_center_crop": False, "keep_aspect_ratio": False}
        kind.from_dict(settings).save_pretrained(folder)
        return {}

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Normalised pixels [B, 3, height, width] -> Tokens [B, N, D]."""
        inputs = inputs.to(self.model.dtype)
        if self.aligned:
            return Tokens.unmasked(
                self.aligned_tokens(self.model(pixel_values=inputs, **self.run_options)).float()
            )
        states = self.hidden_states(pixel_values=inputs, **self.run_options, **self.extra_inputs(inputs))
        return Tokens.unmasked(side_by_side([self._flatten(state) for state in states]))

    def extra_inputs(self, pixels: Tensor) -> dict[str, Tensor]:
        return {}

    def aligned_tokens(self, output: Any) -> Tensor:
        """For a tower of an aligned pair: its embedding, then the patches."""
        raise NotImplementedError

    def channels_last(self, feature_map: Tensor) -> bool:
        width = getattr(self.model.config, "hidden_size", None)
        return feature_map.shape[1] != width == feature_map.shape[3]

    def _flatten(self, state: Tensor) -> Tensor:
        if state.dim() == 3:
            return state
        return state.flatten(1, 2) if self.channels_last(state) else state.flatten(2).mT


def _height_and_width(size: int | Sequence[int]) -> tuple[int, ...]:
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2 or any(type(side) is not int or not 0 < side <= MAX_SIDE for side in sides):
        raise ModalignError(
            f"image_size must be a side or (height, width), of 1 to {MAX_SIDE} pixels, not {size!r}."
        )
    return sides


def _halvings(grid: tuple[int, int]) -> list[tuple[int, int]]:
    """The grid, and what is left of it after each patch merging, as in Swin."""
    rows, columns = grid
    return [grid] if grid == (1, 1) else [grid, *_halvings(((rows + 1) // 2, (columns + 1) // 2))]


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

    @property
    def resample(self) -> Image.Resampling:
        return Image.Resampling[self.processor.data_config["interpolation"].upper()]

    def normalise(self, resized: Image.Image) -> Tensor:
        to_tensor, normalise = self.processor.val_transforms.transforms[-2:]
        return normalise(to_tensor(resized))

    def count_leading(self) -> int:
        if self.layers:  # timm gives the grid alone.
            return 0
        return getattr(self.model.timm_model, "num_prefix_tokens", None) or super().count_leading()

    def save_processor(self, folder: Path) -> dict[str, Any]:
        squashed = {"crop_pct": 1.0, "crop_mode": "squash", "input_size": [3, *self.input_size]}
        whole = squashed if self.resizes_first else {}
        config = copy.deepcopy(self.model.config)
        config.pretrained_cfg = {**config.pretrained_cfg, **whole}
        config.save_pretrained(folder)  # timm's processor is read from the model's config.
        return {**self.processor.data_config, **whole}

    def load_tower(self, dtype: torch.dtype) -> Any:
        return self.checkpoint.model(transformers.TimmWrapperModel, dtype)

    def adapt_to_size(self, model: Any) -> dict[str, Any]:
        if hasattr(model.timm_model, "set_input_size"):
            model.timm_model.set_input_size(img_size=self.input_size)
        return {}

    def channels_last(self, feature_map: Tensor) -> bool:
        # timm gives its earlier layers with channels first, whatever it does for the last.
        return not self.layers and feature_map.shape[1] != self.model.timm_model.num_features


class MaskedAutoencoderVision(PretrainedVision):
    """Left alone, MAE would drop most patches and shuffle the rest."""

    def load_tower(self, dtype: torch.dtype) -> Any:
        model = super().load_tower(dtype)
        model.config.mask_ratio = 0.0
        return model

    def extra_inputs(self, pixels: Tensor) -> dict[str, Tensor]:
        patches = pixels.shape[2] * pixels.shape[3] // self.model.config.patch_size**2
        return {"noise": torch.arange(patches, device=pixels.device).float().expand(pixels.shape[0], -1)}


def _tokens_first_in_memory(head: Any, inputs: tuple[Tensor]) -> Tensor:
    """Given another layout, torch's frozen attention layer copies its weights once for each token."""
    return inputs[0].transpose(0, 1).contiguous().transpose(0, 1)


class SiglipVision(PretrainedVision):
    aligned = True

    def load_tower(self, dtype: torch.dtype) -> Any:
        whole = self.checkpoint.config()
        config = getattr(whole, "vision_config", whole)
        model = self.checkpoint.model(transformers.SiglipVisionModel, dtype, config=config)
        getattr(model, "vision_model", model).head.register_forward_pre_hook(_tokens_first_in_memory)
        return model

    def count_leading(self) -> int:
        return int(self.aligned)  # The pooled embedding.

    def aligned_tokens(self, output: Any) -> Tensor:
        return torch.cat([output.pooler_output[:, None], output.last_hidden_state], 1)


class ClipVision(PretrainedVision):
    aligned = True

    def load_tower(self, dtype: torch.dtype) -> Any:
        whole = self.checkpoint.config()
        config = getattr(whole, "vision_config", whole)
        config.projection_dim = whole.projection_dim
        return self.checkpoint.model(transformers.CLIPVisionModelWithProjection, dtype, config=config)

    def aligned_tokens(self, output: Any) -> Tensor:
        return self.model.visual_projection(self.model.vision_model.post_layernorm(output.last_hidden_state))
