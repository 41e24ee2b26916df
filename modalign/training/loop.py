"""The one training loop. Objectives plug into it.

Batches, dropout and the learning rate are functions of the seed and the step alone. So all methods
see the same batches, and on a CPU a resumed run ends with the very weights of an uninterrupted one.
"""

import math
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from modalign import distributed
from modalign.errors import ModalignError
from modalign.hardware import autocast
from modalign.models.model import Model
from modalign.models.weights import load_own_state, own_state
from modalign.progress import progress
from modalign.training.checkpoint import History, read_checkpoint, write_checkpoint
from modalign.training.corpus import Corpus
from modalign.training.metrics_log import MetricsLog
from modalign.training.recipe import Recipe
from modalign.training.seeding import seed_torch

CHECKPOINT_SECONDS = 60
WARM_UP_SHARE = 0.1
MAX_GRADIENT_NORM = 1.0
PRETRAINED_RATE_FACTOR = 0.03


class Diverged(ModalignError):
    """Training reached NaN or infinity."""


class Objective(nn.Module):
    """Holds the `parts` that it trains, and says what a batch costs and how good the model is."""

    higher_is_better: bool
    start_is_model = False

    def __init__(
        self, model: Model, train: Corpus, validation: Corpus, parts: Mapping[str, nn.Module]
    ) -> None:
        super().__init__()
        self.model = model
        self.train_corpus = train
        self.validation_corpus = validation
        self.parts = nn.ModuleDict(
            {name: part for name, part in parts.items() if any(p.requires_grad for p in part.parameters())}
        )

    def loss(self, items: Tensor, step: int) -> Tensor:
        """The whole batch's loss. Summed over processes, its gradients are the whole batch's too."""
        raise NotImplementedError

    def validate(self) -> float:
        raise NotImplementedError


def fit(
    objective: Objective, recipe: Recipe, seed: int, folder: Path, label: str, log: MetricsLog
) -> History:
    """Train, or go on from the checkpoint in `folder`. Ends with the weights that validated best."""
    model, size = objective.model, len(objective.train_corpus)
    batches_per_epoch = math.ceil(size / recipe.batch_size)
    steps = math.ceil(recipe.epochs * batches_per_epoch)
    validation_steps = {
        math.ceil(steps * check / recipe.validations) for check in range(recipe.validations + 1)
    }
    optimizer = _optimizer(objective, recipe)
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    checkpoint = folder / f"checkpoint-{type(objective).__name__.lower()}.safetensors"
    distributed.copy_from_first_process(own_state(objective).values())
    history, best = read_checkpoint(checkpoint, objective, optimizer)
    started = time.monotonic() - history.seconds
    saved = time.monotonic()

    def diverged(step: int) -> Diverged:
        return Diverged(
            f"{label}: the loss or its gradient is not finite at step {step}. The last good checkpoint "
            f"is kept in {folder}. Try a lower --learning-rate, with a new --out."
        )

    def validate() -> None:
        with torch.no_grad(), autocast(model.device, model.dtype):
            objective.eval()
            score = distributed.from_first_process(objective.validate())
        if not math.isfinite(score):
            raise diverged(history.step)
        history.seconds = time.monotonic() - started
        epoch = history.step / batches_per_epoch
        if history.record(score, epoch, objective.higher_is_better, objective.start_is_model):
            best.update({name: tensor.clone() for name, tensor in own_state(objective).items()})
        log.write(history.curve)

    if not history.curve:
        validate()
    with progress(label, steps, history.step) as advance:
        while history.step < steps and history.checks_without_gain < (recipe.patience or math.inf):
            epoch, batch = divmod(history.step, batches_per_epoch)
            order = torch.from_numpy(np.random.default_rng([seed, epoch]).permutation(size))
            seed_torch(model.device, seed, history.step, distributed.rank())
            for group, peak in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak * rate_factor(history.step, steps)
            loss = compute_gradients(objective, order.tensor_split(batches_per_epoch)[batch], history.step)
            if not math.isfinite(loss):
                raise diverged(history.step + 1)
            optimizer.step()
            history.step += 1
            history.losses.append(loss)
            if history.step in validation_steps:
                validate()
            if history.step in validation_steps or time.monotonic() - saved > CHECKPOINT_SECONDS:
                history.seconds = time.monotonic() - started
                write_checkpoint(checkpoint, objective, optimizer, history, best)
                saved = time.monotonic()
            advance(1)
    load_own_state(objective, best, checkpoint)
    objective.eval().zero_grad()
    return history


@torch.enable_grad()
def compute_gradients(objective: Objective, items: Tensor, step: int) -> float:
    """Leave clipped gradients on the parameters. Returns the loss, or NaN if they are not finite."""
    parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    objective.train().zero_grad()
    with autocast(objective.model.device, objective.model.dtype):
        loss = objective.loss(items, step)
    if loss.requires_grad:  # A process may have been given no item.
        loss.backward()
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    distributed.sum_over_processes([parameter.grad for parameter in parameters if parameter.grad is not None])
    norm = nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
    return float(loss.detach() + 0 * norm)


def rate_factor(step: int, steps: int) -> float:
    """A linear warm-up into a cosine decay."""
    return min((step + 1) / math.ceil(WARM_UP_SHARE * steps), 0.5 + 0.5 * math.cos(math.pi * step / steps))


def _optimizer(objective: Objective, recipe: Recipe) -> torch.optim.Optimizer:
    pretrained = {
        parameter
        for part in objective.modules()
        if getattr(part, "pretrained", False)
        for parameter in part.parameters()
    }
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in objective.parameters():
        if parameter.requires_grad:
            rate = recipe.learning_rate * (PRETRAINED_RATE_FACTOR if parameter in pretrained else 1)
            groups.setdefault((rate, recipe.weight_decay if parameter.dim() > 1 else 0.0), []).append(
                parameter
            )
    return torch.optim.AdamW(
        [{"params": members, "lr": rate, "weight_decay": decay} for (rate, decay), members in groups.items()],
        betas=(0.9, 0.98),
        fused=True,
    )
