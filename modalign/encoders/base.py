"""The contract of every encoder: raw input in, `Tokens` out, preprocessing included."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from modalign.encoders.batching import as_list, batch_runner, length_buckets, prefetch_chunks
from modalign.encoders.contract import example_inputs
from modalign.encoders.tokens import SEQUENCE, TEXT, Layout, Tokens, square_layout
from modalign.errors import ModalignError
from modalign.hardware import reuse_freed_memory
from modalign.registry import Registry

GPU_BATCH_FACTOR = 32


class Encoder(nn.Module):
    """A subclass sets `modality`, `width` and any `layout`, and writes `prepare` and `forward`."""

    modality: str
    width: int
    aligned: bool = False
    """Whether the first token is an embedding that is already aligned with another tower's."""
    batch_elements: int = 2**18
    """Prepared numbers per batch on a CPU. About a thousand tokens stay within its caches."""
    chunk_size: int = 64
    """Inputs that are decoded, sorted by length and cached together on a CPU; fewer if they are large."""
    thread_safe: bool = False
    """Whether, while frozen, several threads may call `forward` at once. On a CPU that is faster."""
    assumes_square = False
    """Set for the picture encoder of a model stored in format version 1, whose grid follows the count."""

    @cached_property
    def layout(self) -> Layout:
        """Class tokens, then a grid or a rate. Every `Tokens` that the encoder gives carries it."""
        return TEXT if self.modality == "text" else SEQUENCE

    def prepare(self, raw: Any) -> Tensor:
        """One raw input -> a tensor [L, ...] on the CPU. Only L may differ between inputs."""
        raise NotImplementedError

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Prepared inputs [B, L, ...], padded on the right, and their mask [B, L] -> Tokens."""
        raise NotImplementedError

    def __call__(self, inputs: Tensor, mask: Tensor) -> Tokens:
        return self.with_layout(super().__call__(inputs, mask))

    def with_layout(self, output: Tokens | tuple[Tensor, Tensor]) -> Tokens:
        """The output of `forward`, carrying this encoder's layout, against which it is checked."""
        values, mask = output
        if self.assumes_square:
            ragged = not torch.compiler.is_exporting() and not mask.all()
            return Tokens(values, mask, SEQUENCE if ragged else square_layout(int(values.shape[1])))
        name, returned = type(self).__name__, getattr(output, "layout", SEQUENCE)
        if returned not in (SEQUENCE, self.layout):
            raise ModalignError(
                f"{name}.forward returns {returned}, but the encoder declares {self.layout}. "
                "Set its `layout` attribute: cached features get their layout from there."
            )
        if self.layout.count is not None and self.layout.count != values.shape[1]:
            raise ModalignError(
                f"{name} gives {values.shape[1]} tokens, but its {self.layout} holds {self.layout.count}."
            )
        return Tokens(values, mask, self.layout)

    @classmethod
    def for_training(cls, captions: Sequence[str], **options: Any) -> Self:
        """A new encoder for a training run. Text encoders learn their vocabulary here."""
        return cls(**options)

    def settings(self) -> dict[str, Any]:
        """Constructor arguments that a model folder must keep, beyond the options that were given."""
        return {}

    def cache_identity(self) -> dict[str, Any] | None:
        """All that decides the output of `precompute`. None keeps features for one run only."""
        return None

    def examples(self) -> list[Any]:
        """For export: three raw inputs, of different lengths if lengths vary."""
        return example_inputs(self.modality)

    def save_preprocessing(self, folder: Path) -> dict[str, Any]:
        """For export: the settings with which to redo `prepare` elsewhere. Files go in `folder`."""
        return {}

    @property
    def trainable(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters())

    @property
    def device(self) -> torch.device:
        return next(chain(self.parameters(), self.buffers()), torch.empty(0)).device

    def precompute(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """The part of `forward` that training never changes, and that is therefore cached."""
        return Tokens(inputs, mask) if self.trainable else self(inputs, mask)

    def finish(self, precomputed: Tokens) -> Tokens:
        """The rest of `forward`."""
        return self(*precomputed) if self.trainable else self.with_layout(precomputed)

    def encode(self, raws: Any) -> Tokens:
        """Raw inputs, or just one -> Tokens. Gradients flow where the encoder is trainable."""
        rows = [row for chunk in self.stream(as_list(raws, self.modality)) for row in chunk]
        if not rows:
            return Tokens.unmasked(torch.empty(0, self.layout.count or 0, self.width), self.layout)
        return self.with_layout(Tokens.pad(rows))

    def stream(self, raws: Sequence[Any], *, precompute: bool = False) -> Iterator[list[Tensor]]:
        """Yield each input's real tokens [N, D], in order, a chunk at a time."""
        reuse_freed_memory()
        run = self.precompute if precompute else self
        device = self.device
        scale = 1 if device.type == "cpu" else GPU_BATCH_FACTOR
        # Gradient and autocast modes belong to the calling thread.
        plain = device.type == "cpu" and not self.trainable and not torch.is_autocast_enabled("cpu")

        def rows_of(batch: list[Tensor]) -> list[Tensor]:
            if len(shapes := {tuple(each.shape[1:]) for each in batch}) > 1:
                raise ModalignError(
                    f"{type(self).__name__} prepared inputs that cannot share a batch: past their first axis "
                    f"they are {' and '.join(map(str, sorted(shapes)[:2]))}. Give them one size."
                )
            return run(*Tokens.pad(batch).to(device)).rows()

        with batch_runner(rows_of, concurrent=plain and self.thread_safe) as run_all:
            for prepared in self.prepare_chunks(raws, self.chunk_size * min(scale, 8)):
                buckets = length_buckets([each.numel() for each in prepared], self.batch_elements * scale)
                results = run_all([[prepared[member] for member in members] for members in buckets])
                rows = dict(zip(chain(*buckets), chain(*results), strict=True))
                yield [rows[member] for member in range(len(prepared))]

    def prepare_chunks(self, raws: Sequence[Any], size: int) -> Iterator[list[Tensor]]:
        """Prepare in threads, one chunk ahead, so that decoding runs beside compute."""
        return prefetch_chunks(self.prepare, raws, size)


ENCODERS: Registry[Encoder] = Registry("encoder", "modalign.encoders")
register_encoder = ENCODERS.register
