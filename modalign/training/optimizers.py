"""AdamW, and Muon for the weight matrices of recipes that ask for it."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from modalign.training.recipe import Recipe

BETAS = (0.9, 0.98)
PRETRAINED_ENCODER_RATE = 0.03  # Times the recipe's learning rate.
ADAPTER_UP_RATE = 6.0  # Likewise. An adapter's second factor begins at zero (LoRA+; Hayou and others, 2024).
MUON_MOMENTUM = 0.95
MUON_MIN_SIDE = 64
MUON_UPDATE_SCALE = 0.4  # The root mean square of an update, over the learning rate. AdamW's is about 0.2.
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


def build_optimizer(
    network: nn.Module, parameters: list[Tensor], recipe: Recipe, dtype: torch.dtype
) -> torch.optim.Optimizer:
    names = {parameter: name for name, parameter in network.named_parameters()}
    pretrained = {
        parameter
        for part in network.modules()
        if getattr(part, "pretrained", False) and hasattr(part, "modality")
        for parameter in part.parameters()
    }
    groups: dict[tuple[float, float, bool], list[Tensor]] = {}
    for parameter in parameters:
        rate = recipe.learning_rate * (PRETRAINED_ENCODER_RATE if parameter in pretrained else 1)
        name = names[parameter]  # type: ignore[index]
        rate *= ADAPTER_UP_RATE if ".lora_B." in name else 1
        decay = recipe.weight_decay if parameter.dim() > 1 else 0.0
        # Towers and shortcuts begin from a solution, which full-rank updates would wash out.
        new = not name.startswith(("towers.", "shortcuts."))
        muon = recipe.muon and new and parameter.dim() == 2 and min(parameter.shape) > MUON_MIN_SIDE
        groups.setdefault((rate, decay, muon), []).append(parameter)
    options = [
        {"params": members, "lr": rate, "weight_decay": decay, "muon": muon}
        for (rate, decay, muon), members in groups.items()
    ]
    return MuonAdamW(options, dtype) if recipe.muon else torch.optim.AdamW(options, betas=BETAS, fused=True)


class MuonAdamW(torch.optim.AdamW):
    """Groups marked `muon` step along their orthogonalised momentum (Jordan and others, 2024).

    torch's own Muon always computes in bfloat16, which many processors only emulate.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        super().__init__(groups, betas=BETAS, fused=True)
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"] if group["muon"] else ():
                state = self.state[parameter]
                if not state:  # AdamW looks for a step count in every state that it loads.
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(parameter))
                momentum = state["momentum"].lerp_(parameter.grad, 1 - MUON_MOMENTUM)
                update = orthogonalise(parameter.grad.lerp_(momentum, MUON_MOMENTUM).to(self.dtype))
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.add_(update, alpha=-group["lr"] * MUON_UPDATE_SCALE * math.sqrt(max(update.shape)))
                parameter.grad = None  # So AdamW passes over it.
        super().step()


def orthogonalise(matrix: Tensor) -> Tensor:
    """The same singular vectors, with all but the smallest singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    matrix = (matrix / matrix.norm().clamp(min=1e-12)).contiguous()
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
