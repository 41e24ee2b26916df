"""The one training loop, and the stages that it runs.

Batches, dropout and the learning rate are functions of the seed and the step alone. So all methods
see the same batches, and on a CPU a resumed run ends with the very weights of an uninterrupted one.
"""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from modalign import distributed
from modalign.errors import ModalignError
from modalign.hardware import autocast, memory_in_use
from modalign.models.connector import Loss
from modalign.models.model import Model
from modalign.models.weights import load_own_state, own_state
from modalign.progress import note, progress
from modalign.training.checkpoint import Checkpoint, History, write_curve
from modalign.training.optimizers import build_optimizer
from modalign.training.recipe import Recipe

CHECKPOINT_SECONDS = 60
ACCELERATOR_STEPS_AHEAD = 50  # Reading a loss waits for the device, so losses are read this many at once.
STEPS_BEFORE_FORECAST = 10
LONG_STAGE_SECONDS = 300
WARM_UP_SHARE = 0.1
MAX_GRADIENT_NORM = 1.0


class Diverged(ModalignError):
    """Training reached NaN or infinity."""


@dataclass(frozen=True)
class Stage:
    """A stretch of gradient descent.

    Args:
        name: Names the stage's checkpoint, so it must be unique in a run.
        loss: A batch in, a `Loss` out.
        learns: The parts of the network that train, by attribute name.
        batches: The step's items and its number in; this process's batches out, whose gradients add up.
        validate: Scores the network as it stands. The weights that score best are kept.
        recipe: Epochs, batch size and learning rate.
        higher_is_better: Of what `validate` returns.
        may_keep_step_0: Whether the network is a usable model before the first step.
        main: Whether this is the objective's own stage, whose curve and score stand for the run.
        item_count: How many things `batches` draws from, where those are not the data's training items.
    """

    name: str
    loss: Callable[[Any], Loss]
    learns: tuple[str, ...]
    batches: Callable[[Tensor, int], Iterable[Any]]
    validate: Callable[[], float]
    recipe: Recipe
    higher_is_better: bool = True
    may_keep_step_0: bool = False
    main: bool = False
    item_count: int | None = None


@dataclass(frozen=True)
class ClosedForm:
    """A stage that needs no gradients. It is quick, so a resumed run just solves it again.

    `solve` takes no argument. Where it reuses an earlier solution, `reused_seconds` is what that one took.
    """

    name: str
    solve: Callable[[], object]
    reused_seconds: float = 0.0


@dataclass(frozen=True)
class Loop:
    """Runs the stages of one model on `item_count` training items, with checkpoints in `folder`."""

    model: Model
    item_count: int
    seed: int
    folder: Path
    tensorboard: bool = False

    def run(self, stage: Stage | ClosedForm) -> History:
        if isinstance(stage, Stage):
            return self._descend(stage)
        started = time.monotonic()
        with torch.no_grad():
            stage.solve()
        # SVD results can differ between machines, so broadcast rank 0's.
        distributed.broadcast(own_state(self.model.network).values())
        return History(seconds=time.monotonic() - started + stage.reused_seconds)

    def _descend(self, stage: Stage) -> History:
        """Train, or go on from the stage's checkpoint. Ends with the weights that validated best."""
        network, recipe = self.model.network, stage.recipe
        item_count = stage.item_count or self.item_count
        batches_per_epoch = math.ceil(item_count / recipe.batch_size)
        steps = math.ceil(recipe.epochs * batches_per_epoch)
        checks = {math.ceil(steps * check / recipe.validations) for check in range(recipe.validations + 1)}
        gradients = Gradients(self.model, stage)
        optimizer = build_optimizer(network, gradients.parameters, recipe, self.model.dtype)
        peak_rates = [group["lr"] for group in optimizer.param_groups]
        path = self.folder / f"checkpoint-{stage.name}.safetensors"
        history, best = History(), {}
        if stored := Checkpoint.read(path):
            history, best = stored.history, stored.best_weights
            load_own_state(network, stored.weights, path, stage.learns)
            optimizer.load_state_dict({**optimizer.state_dict(), "state": stored.moments})
        started, saved = time.monotonic() - history.seconds, time.monotonic()

        def validate() -> None:
            with torch.no_grad(), autocast(self.model.device, self.model.dtype):
                network.eval()
                score = distributed.from_first_process(stage.validate())
            self._check_finite(score, stage, history.step)
            history.seconds = time.monotonic() - started
            epoch = history.step / batches_per_epoch
            if history.record(score, epoch, stage.higher_is_better, stage.may_keep_step_0):
                best.update(
                    {name: tensor.clone() for name, tensor in own_state(network, stage.learns).items()}
                )
            log = "metrics.jsonl" if stage.main else f"metrics-{stage.name}.jsonl"
            write_curve(self.folder / log, history.curve, self.tensorboard)

        if not history.curve:
            validate()
        unread: list[Tensor] = []
        first_step, first_time = history.step, time.monotonic()
        with progress(self._label(stage), steps, history.step) as advance:
            while history.step < steps and history.checks_without_gain < (recipe.patience or math.inf):
                epoch, batch = divmod(history.step, batches_per_epoch)
                order = torch.from_numpy(np.random.default_rng([self.seed, epoch]).permutation(item_count))
                seed_torch(self.model.device, self.seed, history.step, distributed.rank())
                for group, peak in zip(optimizer.param_groups, peak_rates, strict=True):
                    group["lr"] = peak * rate_factor(history.step, steps)
                unread.append(gradients.compute(order.tensor_split(batches_per_epoch)[batch], history.step))
                optimizer.step()
                history.step += 1
                saves = history.step in checks or time.monotonic() - saved > CHECKPOINT_SECONDS
                if saves or unread[0].is_cpu or len(unread) == ACCELERATOR_STEPS_AHEAD:
                    self._read_losses(unread, history, stage)
                if history.step - first_step == STEPS_BEFORE_FORECAST:
                    self._forecast(stage, first_time, steps - history.step)
                if history.step in checks:
                    validate()
                if saves:
                    history.seconds = time.monotonic() - started
                    moments = optimizer.state_dict()["state"]
                    Checkpoint(history, own_state(network, stage.learns), best, moments).write(path)
                    saved = time.monotonic()
                advance(1)
        load_own_state(network, best, path, stage.learns)
        network.eval().zero_grad()
        return history

    def _read_losses(self, unread: list[Tensor], history: History, stage: Stage) -> None:
        """Move the last steps' losses to `history`. No checkpoint is written before this has passed."""
        for step, loss in enumerate(torch.stack(unread).tolist(), history.step - len(unread) + 1):
            self._check_finite(loss, stage, step)
            history.losses.append(loss)
        unread.clear()

    def _forecast(self, stage: Stage, started: float, steps_left: int) -> None:
        seconds = (time.monotonic() - started) * steps_left / STEPS_BEFORE_FORECAST
        if seconds > LONG_STAGE_SECONDS:
            gigabytes = memory_in_use(self.model.device) / 1e9
            note(
                f"{self._label(stage)}: expect about {seconds / 60:.0f} minutes, "
                f"and {gigabytes:.1f} GB of {self.model.device.type} memory."
            )

    def _label(self, stage: Stage) -> str:
        return f"Training {self.model.spec.fusion}, seed {self.seed}" + (
            "" if stage.main else f", {stage.name}"
        )

    def _check_finite(self, value: float, stage: Stage, step: int) -> None:
        if not math.isfinite(value):
            raise Diverged(
                f"{self._label(stage)}: the loss or its gradient is not finite at step {step}. The last good "
                f"checkpoint is kept in {self.folder}. Try a lower --learning-rate, with a new --out."
            )


class Gradients:
    """Computes a step's gradients, summed over its batches and over the processes."""

    def __init__(self, model: Model, stage: Stage) -> None:
        self.model = model
        self.stage = stage
        state = own_state(model.network, stage.learns, keep_vars=True)
        self.parameters = list(dict.fromkeys(tensor for tensor in state.values() if tensor.requires_grad))
        if not self.parameters:
            raise ModalignError(
                f"The stage {stage.name!r} has nothing to train in {', '.join(stage.learns)}."
            )
        self.loss: nn.Module = _StageLoss(stage.loss, self.parameters)
        if distributed.world_size() > 1:  # A step may leave out a modality, and so its weights.
            self.loss = DistributedDataParallel(self.loss, find_unused_parameters=True)

    @torch.enable_grad()
    def compute(self, items: Tensor, step: int) -> Tensor:
        """Leave clipped gradients on the parameters. Returns the loss, or NaN if they are not finite."""
        network = self.model.network
        network.eval().zero_grad()
        for name in self.stage.learns:
            if isinstance(part := network.get_part(name), nn.Module):
                part.train()
        totals = torch.zeros(2, device=self.model.device)
        batches = list(self.stage.batches(items, step))
        for batch in batches:
            with self._exchange(batch is batches[-1]):
                with autocast(self.model.device, self.model.dtype):
                    total, count = self.loss(batch)
                total.backward(inputs=self.parameters)
            totals[0] += total.detach()
            totals[1] += count
        total, count = distributed.summed(totals)
        count = count.clamp(min=1)
        scale = distributed.world_size() / count  # DistributedDataParallel takes the mean over processes.
        for parameter in self.parameters:
            parameter.grad = (
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.mul_(scale)
            )
        norm = nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM)
        return torch.where(norm.isfinite(), total / count, torch.nan)

    def _exchange(self, now: bool) -> AbstractContextManager[Any]:
        """Gradients cross between processes once a step, with its last batch."""
        return (
            self.loss.no_sync()
            if isinstance(self.loss, DistributedDataParallel) and not now
            else nullcontext()
        )


class _StageLoss(nn.Module):
    """Shows DistributedDataParallel the weights that learn, and no frozen tower that it would copy."""

    def __init__(self, loss: Callable[[Any], Loss], parameters: list[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)
        self.compute = lambda batch: loss(batch)  # A module assigned here would count as a child.

    def forward(self, batch: Any) -> Loss:
        total, count = self.compute(batch)
        # Text alone before a frozen language model reaches no weight, but every process must take part.
        return Loss(total if total.requires_grad else total + 0 * self.weights[0].sum(), count)


def rate_factor(step: int, steps: int) -> float:
    """A linear warm-up into a cosine decay."""
    return min((step + 1) / math.ceil(WARM_UP_SHARE * steps), 0.5 + 0.5 * math.cos(math.pi * step / steps))


def seed_torch(device: torch.device, *keys: int) -> None:
    """Make the random state a function of `keys`."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type != "cpu":
        torch.manual_seed(seed)


def own_random_state(device: torch.device) -> AbstractContextManager[None]:
    """Give the caller's random state back at the end."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
