"""Training the last layers of a pretrained picture encoder, with the frozen layers' output cached."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from modalign.encoders.base import Encoder
from modalign.encoders.pretrained.vision import PretrainedVision
from modalign.encoders.tokens import Tokens
from modalign.errors import ModalignError
from modalign.hardware import autocast
from modalign.kernels import agree, current_weight_name


class TunedVision(Encoder):
    """Splits a vision transformer in two by running its own forward pass over part of its layers.

    That keeps each architecture's embedding, final norm and pooling head without naming them.
    """

    modality = "image"

    def __init__(self, whole: PretrainedVision, layers: int, dtype: torch.dtype) -> None:
        super().__init__()
        if whole.layers:
            raise ModalignError("tune_layers trains the last layers, so it cannot be combined with layer.")
        self.whole = whole.requires_grad_(False)
        self.width, self.aligned, self.batch_elements = whole.width, whole.aligned, whole.batch_elements
        self.checkpoint, self.layout = whole.checkpoint, whole.layout
        self.dtype = dtype
        depth = getattr(whole.model.config, "num_hidden_layers", 0)
        stacks = [
            name
            for name, module in whole.model.named_modules()
            if isinstance(module, nn.ModuleList) and len(module) == depth
        ]
        if not stacks:
            raise ModalignError(f"{self.checkpoint.name} has no stack of transformer layers to tune.")
        if not 0 < layers <= depth:
            raise ModalignError(f"Cannot tune {layers} layers: {self.checkpoint.name} offers {depth}.")
        self.stack_name = stacks[0]
        self.first_tuned = depth - layers
        whole.model.get_submodule(self.stack_name)[self.first_tuned :].requires_grad_(True)
        self.blank = nn.Buffer(self.prepare(Image.new("RGB", (8, 8))).to(whole.device), persistent=False)
        if not self._splits_exactly():
            raise ModalignError(
                f"{self.checkpoint.name} cannot be split between its layers to tune the last."
            )

    @torch.no_grad()
    def _splits_exactly(self) -> bool:
        batch = Tokens.unmasked(self.prepare(self.examples()[0])[None]).to(self.device)
        try:
            in_two = self.finish(self.precompute(*batch)).values
        except RuntimeError, IndexError, TypeError:  # Its layers are not a plain sequence.
            return False
        return agree([in_two], [self(*batch).values], self.dtype)

    def cache_identity(self) -> dict[str, Any] | None:
        identity, precision = self.whole.cache_identity(), str(self.dtype).removeprefix("torch.")
        return identity and {**identity, "precision": precision, "layers": self.first_tuned}

    def settings(self) -> dict[str, Any]:
        return self.whole.settings()

    def with_current_names(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Stored layers bear the names of the transformers version that trained them."""
        known, prefix = self.state_dict(), "whole.model."
        return {
            name
            if name in known
            else prefix + current_weight_name(self.whole.model, name.removeprefix(prefix)): tensor
            for name, tensor in state.items()
        }

    def prepare(self, raw: Any) -> Tensor:
        return self.whole.prepare(raw)

    def save_preprocessing(self, folder: Path) -> dict[str, Any]:
        return self.whole.save_preprocessing(folder)

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Normalised pixels [B, 3, height, width] -> Tokens [B, N, D]."""
        with autocast(self.device, self.dtype):
            return self.whole(inputs, mask)

    def precompute(self, inputs: Tensor, mask: Tensor) -> Tokens:
        reached: list[Tensor] = []
        with self._layers(slice(self.first_tuned + 1), reached.append), torch.no_grad():
            self.whole(inputs, mask)
        return Tokens.unmasked(reached[0].float())

    def finish(self, precomputed: Tokens) -> Tokens:
        hidden = precomputed.values.float()
        with self._layers(slice(self.first_tuned, None), lambda embedded: hidden):
            blank = self.blank.expand(hidden.shape[0], -1, -1, -1)
            return self.with_layout(self.whole(blank, precomputed.mask))

    @contextmanager
    def _layers(self, kept: slice, at_first_tuned: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
        """Run only the `kept` layers; `at_first_tuned` sees that layer's input, and may replace it."""

        def hook(layer: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
            replacement = at_first_tuned(arguments[0])
            return None if replacement is None else (replacement, *arguments[1:])

        stack = self.whole.model.get_submodule(self.stack_name)
        self.whole.model.set_submodule(self.stack_name, stack[kept])
        try:
            with stack[self.first_tuned].register_forward_pre_hook(hook), autocast(self.device, self.dtype):
                yield
        finally:
            self.whole.model.set_submodule(self.stack_name, stack)
