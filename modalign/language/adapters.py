"""Low-rank adapters (LoRA) on a pretrained language model, through peft and in peft's file format."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.nn import functional

from modalign.errors import ModalignError
from modalign.storage import atomic_path, write_text

TARGETS = ("attention", "all-linear")
ALPHA_PER_RANK = 2
ADAPTER_NAME = "default"
CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
# The entries of peft's config that, with the weights, decide what the adapters compute.
DEFINING_FIELDS = ("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "alpha_pattern")


def check_adapter_settings(rank: Any, targets: Any, dropout: Any) -> None:
    if type(rank) is not int or rank < 0:
        raise ModalignError(f"lora_rank must be a whole number, 0 or more, not {rank!r}.")
    if targets not in TARGETS:
        raise ModalignError(f"lora_targets must be {' or '.join(TARGETS)}, not {targets!r}.")
    if not isinstance(dropout, int | float) or not 0 <= dropout < 1:
        raise ModalignError(f"lora_dropout must be at least 0 and below 1, not {dropout!r}.")


class Adapters:
    """Adds float32 adapters to a transformers model, in place. They begin as the identity."""

    def __init__(self, model: Any, settings: dict[str, Any]) -> None:
        from peft import LoraConfig, inject_adapter_in_model
        from transformers.pytorch_utils import Conv1D

        name, targets = settings["name"], settings["lora_targets"]
        layers = _target_layers(model, targets, (nn.Linear, Conv1D))
        if not layers:
            raise ModalignError(f"{name} has no {targets} layers to adapt. Use a LoRA rank of 0.")
        self._config: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
            "base_model_name_or_path": name,
            "r": settings["lora_rank"],
            "lora_alpha": ALPHA_PER_RANK * settings["lora_rank"],
            "lora_dropout": settings["lora_dropout"],
            "fan_in_fan_out": any(isinstance(layer, Conv1D) for layer in layers.values()),
            "target_modules": list(layers),
        }
        # Only `reset` draws from the seed, so that a new model and a reset one begin alike.
        with torch.random.fork_rng(devices=[]):
            try:
                inject_adapter_in_model(LoraConfig(**self._config), model, ADAPTER_NAME)
            except ValueError as error:
                raise ModalignError(f"peft cannot adapt {name}: {error} Use a LoRA rank of 0.") from error
        self._layers = {path: model.get_submodule(path) for path in layers}
        for layer in self._layers.values():
            layer.lora_A.float()
            layer.lora_B.float()
        self._adapted = set(self._layers.values())
        self.dropout = 0.0  # The rate in force: 0 outside training.
        self.reset()

    def reset(self) -> None:
        for layer in self._layers.values():
            layer.reset_lora_parameters(ADAPTER_NAME, True)
            layer.zero_grad()

    def train(self, mode: bool) -> None:
        """Switch the adapters' dropout alone: the pretrained model's own stays off."""
        for layer in self._layers.values():
            layer.lora_dropout.train(mode)
        self.dropout = self._config["lora_dropout"] if mode else 0.0

    def covers(self, layer: nn.Module) -> bool:
        return layer in self._adapted

    def are_plain(self) -> bool:
        """False once peft has been told to merge, disable, scale or swap them."""
        return all(
            not layer.merged
            and not layer.disable_adapters
            and layer.active_adapters == [ADAPTER_NAME]
            and layer.scaling[ADAPTER_NAME] == ALPHA_PER_RANK
            for layer in self._layers.values()
        )

    def factors(self, blocks: Sequence[Sequence[Any]]) -> tuple[Tensor, Tensor]:
        """(downs, ups), where `ups[i] @ downs[i]` is what the adapters add to block i's stacked weights."""
        rank, count = self._config["r"], len(blocks[0])
        downs = torch.cat([layer.lora_A[ADAPTER_NAME].weight for block in blocks for layer in block])
        ups = [
            functional.pad(
                torch.stack([layer.lora_B[ADAPTER_NAME].weight for layer in layers]),
                (place * rank, (count - 1 - place) * rank),
            )
            for place, layers in enumerate(zip(*blocks, strict=True))
        ]
        return downs.unflatten(0, (len(blocks), -1)), torch.cat(ups, 1) * ALPHA_PER_RANK

    def flat_weights(self) -> Tensor:
        return torch.cat([weight.detach().flatten() for weight in self._weights().values()])

    def save(self, folder: Path) -> None:
        weights = {name: weight.detach().cpu() for name, weight in self._weights().items()}
        with atomic_path(folder / WEIGHTS_FILE) as partial:
            partial.write_bytes(save(weights, metadata={"format": "pt"}))
        write_text(folder / CONFIG_FILE, json.dumps(self._config, indent=2) + "\n")

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        try:
            config = json.loads((folder / CONFIG_FILE).read_bytes())
            stored = load((folder / WEIGHTS_FILE).read_bytes())
            found = {field: config.get(field) or None for field in DEFINING_FIELDS}
        except (OSError, ValueError, AttributeError, SafetensorError) as error:
            raise ModalignError(f"The adapters in {folder} are missing or damaged: {error}") from error
        weights = self._weights()
        found |= {name: list(weight.shape) for name, weight in stored.items()}
        expected = {field: self._config.get(field) for field in DEFINING_FIELDS}
        expected |= {name: list(weight.shape) for name, weight in weights.items()}
        for key in expected | found:
            if found.get(key) != expected.get(key):
                raise ModalignError(
                    f"The adapters in {folder} do not fit this model: {key} is "
                    f"{found.get(key) or 'absent'} there, and {expected.get(key) or 'absent'} here."
                )
        for name, weight in weights.items():
            weight.copy_(stored[name])

    def _weights(self) -> dict[str, nn.Parameter]:
        """The parameters, under the names that they have in peft's files."""
        return {
            f"base_model.model.{path}.{factor}.weight": getattr(layer, factor)[ADAPTER_NAME].weight
            for path, layer in self._layers.items()
            for factor in ("lora_A", "lora_B")
        }


def _target_layers(model: Any, targets: str, kinds: tuple[type, ...]) -> dict[str, Any]:
    """The linear layers to adapt, by path. The output layer is never one of them."""
    blocks = [
        block
        for block in model.modules()
        if (block is model if targets == "all-linear" else "Attention" in type(block).__name__)
    ]
    inside = {layer for block in blocks for layer in block.modules()} - {model.get_output_embeddings()}
    return {
        path: layer for path, layer in model.named_modules() if layer in inside and isinstance(layer, kinds)
    }
