"""What a stage keeps on disk while it runs: its checkpoint, and its learning curve."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from modalign import distributed
from modalign.errors import ModalignError, import_extra
from modalign.models.migrations import migrate_checkpoint_weights
from modalign.models.weights import read_tensors, write_tensors
from modalign.progress import note
from modalign.storage import FORMAT_VERSION, check_version, write_text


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

    def record(self, score: float, epoch: float, higher_is_better: bool, may_keep_step_0: bool) -> bool:
        """Add a point, and say whether it is the best. A tie goes to the later one, but step 0 wins it."""
        loss = fmean(self.losses) if self.losses else None
        self.curve.append(
            {"epoch": round(epoch, 3), "seconds": self.seconds, "loss": loss, "validation": score}
        )
        self.losses.clear()
        gain = (score - self.curve[self.best]["validation"]) * (1 if higher_is_better else -1)
        replaces_step_0 = self.best == 0 and (gain > 0 or not may_keep_step_0)
        if replaces_step_0 or (self.best > 0 and gain >= 0):
            self.best = len(self.curve) - 1
        return self.best == len(self.curve) - 1


@dataclass
class Checkpoint:
    """A stage's state, in one safetensors file that is whole or absent."""

    history: History
    weights: dict[str, Tensor]
    best_weights: dict[str, Tensor]
    moments: dict[int, dict[str, Tensor]]  # The optimizer's state, by the parameter's number.

    def write(self, path: Path) -> None:
        if distributed.rank():
            return
        record = json.dumps({"format_version": FORMAT_VERSION, **asdict(self.history)}).encode()
        sections: dict[Any, dict[str, Tensor]] = {
            "history": {"json": torch.frombuffer(bytearray(record), dtype=torch.uint8)},
            "now": self.weights,
            "best": self.best_weights,
        }
        tensors = {
            f"{section}/{name}": tensor
            for section, members in (sections | self.moments).items()
            for name, tensor in members.items()
        }
        write_tensors(path, tensors)

    @classmethod
    def read(cls, path: Path) -> Checkpoint | None:
        if not distributed.from_first_process(path.exists()):
            return None
        sections: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in read_tensors(path).items():
            section, _, name = key.partition("/")
            sections[section][name] = tensor
        if "history" not in sections:
            raise ModalignError(f"{path} is not a modalign checkpoint.")
        record = json.loads(sections.pop("history")["json"].numpy().tobytes())
        version = record.pop("format_version", None)
        check_version(path, version)
        weights = [sections.pop("now"), sections.pop("best")]
        now, best = map(migrate_checkpoint_weights, weights) if version == 1 else weights
        note(f"Resuming from step {record['step']} of {path}.")
        return cls(History(**record), now, best, {int(number): state for number, state in sections.items()})


def write_curve(path: Path, curve: list[dict[str, Any]], tensorboard: bool) -> None:
    """Record the last point of `curve`. The file is written anew, so a resumed run repeats no line."""
    if distributed.rank():
        return
    write_text(path, "".join(json.dumps(point) + "\n" for point in curve))
    if tensorboard:
        boards = import_extra("torch.utils.tensorboard", "tensorboard")
        with boards.SummaryWriter(path.parent / "tensorboard") as board:
            for name, value in curve[-1].items():
                if value is not None:
                    board.add_scalar(f"{path.stem}/{name}", value, len(curve) - 1)
