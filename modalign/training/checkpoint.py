"""A training run's state, in one safetensors file that is whole or absent."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from modalign import distributed
from modalign.errors import ModalignError
from modalign.models.weights import load_own_state, own_state, read_tensors, write_tensors
from modalign.progress import note
from modalign.storage import FORMAT_VERSION, check_version


@dataclass
class History:
    """`curve` has a point for each validation; `losses` are those of the steps since the last one."""

    step: int = 0
    seconds: float = 0.0
    best: int = 0
    curve: list[dict[str, Any]] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    @property
    def checks_without_gain(self) -> int:
        scores = [point["validation"] for point in self.curve]
        return len(scores) - 1 - scores.index(scores[self.best], min(self.best, 1))

    def record(self, score: float, epoch: float, higher_is_better: bool, start_is_model: bool) -> bool:
        """Add a point, and say whether it is the best. A tie goes to the later one.

        A start that is a model in its own right must be beaten; a random one is never kept.
        """
        loss = fmean(self.losses) if self.losses else None
        self.curve.append(
            {"epoch": round(epoch, 3), "seconds": self.seconds, "loss": loss, "validation": score}
        )
        self.losses.clear()
        gain = (score - self.curve[self.best]["validation"]) * (1 if higher_is_better else -1)
        beats_start = gain > 0 or not start_is_model
        if gain >= 0 if self.best else beats_start:
            self.best = len(self.curve) - 1
        return self.best == len(self.curve) - 1


def write_checkpoint(
    path: Path, module: nn.Module, optimizer: torch.optim.Optimizer, history: History, best: dict[str, Tensor]
) -> None:
    if distributed.rank():
        return
    record = json.dumps({"format_version": FORMAT_VERSION, **asdict(history)}).encode()
    tensors = {
        "history/json": torch.frombuffer(bytearray(record), dtype=torch.uint8),
        **{f"now/{name}": tensor for name, tensor in own_state(module).items()},
        **{f"best/{name}": tensor for name, tensor in best.items()},
        **{
            f"{index}/{name}": tensor
            for index, moments in optimizer.state_dict()["state"].items()
            for name, tensor in moments.items()
        },
    }
    write_tensors(path, tensors)


def read_checkpoint(
    path: Path, module: nn.Module, optimizer: torch.optim.Optimizer
) -> tuple[History, dict[str, Tensor]]:
    """Restore `module` and `optimizer` if there is a checkpoint. Returns the history and the best weights."""
    if not distributed.from_first_process(path.exists()):
        return History(), {}
    sections: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in read_tensors(path).items():
        section, _, name = key.partition("/")
        sections[section][name] = tensor
    if "history" not in sections:
        raise ModalignError(f"{path} is not a modalign checkpoint.")
    record = json.loads(sections.pop("history")["json"].numpy().tobytes())
    check_version(path, record.pop("format_version", None))
    load_own_state(module, sections.pop("now"), path)
    best = sections.pop("best")
    state = {int(index): moments for index, moments in sections.items()}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    note(f"Resuming from step {record['step']} of {path}.")
    return History(**record), best
