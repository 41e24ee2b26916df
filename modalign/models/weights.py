"""Weights on disk: safetensors only, written whole, and loaded strictly."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from modalign.errors import ModalignError
from modalign.storage import atomic_path


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    # Copies, because safetensors refuses tied weights.
    content = save(
        {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    )
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load(path.read_bytes())
    except (FileNotFoundError, SafetensorError) as error:
        raise ModalignError(f"{path} is missing or damaged: {error}") from error


def own_state(
    module: nn.Module, parts: Sequence[str] | None = None, keep_vars: bool = False
) -> dict[str, Any]:
    """The state of `module`, less the frozen weights of pretrained models, which are kept by name.

    `parts` narrows it to these children and parameters, in this order.
    """
    borrowed = {
        f"{path}.{name}".lstrip(".")
        for path, part in module.named_modules()
        if getattr(part, "pretrained", False)
        for name, tensor in part.state_dict(keep_vars=True).items()
        if not tensor.requires_grad
    }
    state = {
        name: tensor
        for name, tensor in module.state_dict(keep_vars=keep_vars).items()
        if name not in borrowed
    }
    if parts is None:
        return state
    return {name: state[name] for part in parts for name in state if f"{name}.".startswith(f"{part}.")}


def load_own_state(
    module: nn.Module, state: dict[str, Tensor], source: object, parts: Sequence[str] | None = None
) -> None:
    expected = own_state(module, parts)
    faults = [
        *(f"{name} is missing" for name in expected if name not in state),
        *(f"{name} is not expected" for name in state if name not in expected),
        *(
            f"{name} has the shape {list(state[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in expected.items()
            if name in state and state[name].shape != tensor.shape
        ),
    ]
    if faults:
        raise ModalignError(f"The weights in {source} do not fit the config: {'; '.join(faults[:3])}.")
    module.load_state_dict(state, strict=False)


def save_tower(tower: Any, folder: Path, name: str) -> None:
    """Store what a tower has that its name does not give back."""
    if getattr(tower, "adapters", None):
        tower.save_adapters(folder)
    elif state := own_state(tower):
        write_tensors(folder / f"model-{name}.safetensors", state)


def load_tower(tower: Any, folder: Path, name: str) -> None:
    if getattr(tower, "adapters", None):
        tower.load_adapters(folder)
    elif own_state(tower):
        file = folder / f"model-{name}.safetensors"
        renamed = getattr(tower, "with_current_names", dict)
        load_own_state(tower, renamed(read_tensors(file)), file)
