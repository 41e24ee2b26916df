"""A run's metrics, as JSON Lines and optionally for TensorBoard."""

import json
from pathlib import Path
from typing import Any

from modalign import distributed
from modalign.errors import import_extra
from modalign.storage import write_text


class MetricsLog:
    def __init__(self, path: Path, tensorboard: bool) -> None:
        self.path = path
        self.tensorboard = tensorboard

    def write(self, curve: list[dict[str, Any]]) -> None:
        """Record the last point of `curve`. The file is written anew, so a resumed run repeats no line."""
        if distributed.rank():
            return
        write_text(self.path, "".join(json.dumps(point) + "\n" for point in curve))
        if self.tensorboard:
            boards = import_extra("torch.utils.tensorboard", "tensorboard")
            with boards.SummaryWriter(self.path.parent / "tensorboard") as board:
                for name, value in curve[-1].items():
                    if value is not None:
                        board.add_scalar(f"{self.path.stem}/{name}", value, len(curve) - 1)
