"""What the wrappers of pretrained models share: loading, a trial run, precision and cache identity."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from modalign.encoders.base import Encoder
from modalign.encoders.hub import Checkpoint, first_line
from modalign.encoders.int8 import convert_to_int8, uses_int8
from modalign.encoders.tokens import Tokens
from modalign.errors import ModalignError, is_out_of_memory
from modalign.hardware import compute_dtype
from modalign.kernels import accelerate

FINAL_NORM_NAMES = ("layernorm", "post_layernorm", "final_layer_norm", "final_norm", "layer_norm", "norm")


class PretrainedEncoder(Encoder):
    """Frozen, its weights are held in the compute precision. Trainable, they are float32.

    Args:
        layer: An index into transformers' `hidden_states`, or several, whose features are
            concatenated. By default, the model's last hidden state.
        final_norm: Put each chosen layer through the model's last normalisation, as DINOv2's
            own `get_intermediate_layers` does.
        int8: Whether the precision `auto` is int8 on an x86 CPU. By default it is for the checkpoints
            that were measured, where the processor has no bfloat16.
    """

    pretrained = True
    thread_safe = True
    trial_inputs = 1
    float_layers = 1  # Under int8. In a flat picture, the first layer's inputs differ only slightly.

    def __init__(
        self,
        checkpoint: Checkpoint,
        precision: str,
        device: torch.device,
        frozen: bool,
        *,
        layer: int | Sequence[int] | None = None,
        final_norm: bool = False,
        int8: bool | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(int8, bool | None):
            raise ModalignError(f"int8 must be true or false, not {int8!r}.")
        int8 = frozen and uses_int8(checkpoint.name, precision, device, int8)
        self.checkpoint = checkpoint
        self.precision = precision
        self.layers = _as_indices(layer)
        self.final_norm = final_norm and bool(self.layers)
        self.aligned = self.aligned and not self.layers
        dtype = compute_dtype(precision if frozen and not int8 else "float32", device)
        try:
            self.model = self.load_model(dtype)
            # Only tokens are used, and a pooler's weights may have been left random.
            if any(name.startswith("pooler.") for name, _ in self.model.named_parameters()):
                self.model.pooler = nn.Identity()
            self.requires_grad_(not frozen).to(device).eval()
            batch = Tokens.pad([self.prepare(raw) for raw in self.examples()[: self.trial_inputs]]).to(device)
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                tokens = self.try_out(batch)
        except Exception as error:  # An architecture's own code can raise anything.
            if isinstance(error, ModalignError) or is_out_of_memory(error):
                raise
            raise unusable(checkpoint, f"{type(error).__name__}: {first_line(error)}") from error
        self.width = tokens.values.shape[-1]
        accelerate(self.model, lambda: self.forward(*batch).rows(), tokens.rows())
        self._has_int8_layers = int8 and convert_to_int8(self.model, self.float_layers)

    @property
    def number_format(self) -> str:
        """`int8`, `bfloat16` or `float32`: what it computes in, where it now is."""
        on_cpu_in_float32 = self.device.type == "cpu" and self.model.dtype == torch.float32
        in_int8 = self._has_int8_layers and on_cpu_in_float32 and not self.trainable
        return "int8" if in_int8 else str(self.model.dtype).removeprefix("torch.")

    def load_model(self, dtype: torch.dtype) -> Any:
        """Load the model and its preprocessing."""
        raise NotImplementedError

    def try_out(self, batch: Tokens) -> Tokens:
        """The first `forward`, on synthetic inputs. It settles and checks what a config leaves open."""
        return self.forward(*batch)

    def hidden_states(self, **inputs: Any) -> list[Tensor]:
        """Run the model, for the output of each chosen layer."""
        if not self.layers:
            return [self.model(**inputs).last_hidden_state]
        output = self.model(**inputs, output_hidden_states=True)
        return self.choose_layers(output.hidden_states, output.last_hidden_state)

    def choose_layers(self, states: Sequence[Tensor], last: Tensor) -> list[Tensor]:
        name, count = self.checkpoint.name, len(states)
        if not all(-count <= index < count for index in self.layers):
            raise ModalignError(
                f"{name} has hidden states {-count} to {count - 1}, so layer cannot be {self.layers}."
            )
        chosen = [states[index] for index in self.layers]
        if len({state.shape for state in chosen}) > 1:
            raise ModalignError(
                f"The layers {self.layers} of {name} differ in shape, so they cannot be joined."
            )
        if not self.final_norm:
            return chosen
        # In some models, the last of the hidden states is normalised already.
        return [state if state is last else self._last_norm()(state) for state in chosen]

    def _last_norm(self) -> nn.Module:
        for name, module in self.model.named_modules():
            *parents, own = name.split(".")
            if own in FINAL_NORM_NAMES and set(parents) <= {"vision_model", "text_model", "timm_model"}:
                return module
        raise ModalignError(f"{self.checkpoint.name} ends with no normalisation, so final_norm cannot apply.")

    def preprocessing(self) -> dict[str, Any]:
        """Settings that decide the tokens, and that the checkpoint's revision does not fix."""
        return {}

    def cache_identity(self) -> dict[str, Any] | None:
        if not self.checkpoint.revision:
            return None
        return {
            "encoder": self.checkpoint.name,
            "revision": self.checkpoint.revision,
            "modality": self.modality,
            "precision": self.number_format,
            "trainable": self.trainable,
            **self.preprocessing(),
            **only_set(layer=self.layers, final_norm=self.final_norm),
        }

    def train(self, mode: bool = True) -> Self:
        """A frozen model never uses dropout."""
        return super().train(mode and self.trainable)


def only_set(**settings: Any) -> dict[str, Any]:
    """Settings enter a cache's key only where they are set, so that a new one leaves caches valid."""
    return {name: value for name, value in settings.items() if value}


def side_by_side(states: Sequence[Tensor]) -> Tensor:
    """Each [B, N, D] -> float32 [B, N, layers * D]."""
    return (states[0] if len(states) == 1 else torch.cat(list(states), -1)).float()


def unusable(checkpoint: Checkpoint, reason: str) -> ModalignError:
    return ModalignError(
        f"{checkpoint.name} is a {checkpoint.config().model_type} model, which modalign cannot use as an "
        f"encoder ({reason}). Wrap it in an Encoder of your own, and register that."
    )


def _as_indices(layer: int | Sequence[int] | None) -> list[int]:
    if layer is None:
        return []
    indices = list(layer) if isinstance(layer, Sequence) else [layer]
    if not indices or any(type(index) is not int for index in indices):
        raise ModalignError(f"layer must be a whole number or a list of them, not {layer!r}.")
    return indices
