"""Run under torchrun by test_distributed.py: saves a step's gradients, then trains and is killed once."""

import json
import os
import signal
import sys
from pathlib import Path

import torch

import modalign
from modalign.training.loop import Gradients
from tests.tiny_checkpoints import tiny_checkpoint
from tests.training.experiments import before_stage, experiment_for, frozen_towers, one_step


def first_steps(settings):
    pretrained = {"objective": "caption", "language_model": str(tiny_checkpoint("llama"))}
    cases = {
        "contrastive": {},
        "teacher": frozen_towers(),
        "matching": {"rerank": True},
        "captioning": {"objective": "caption"},
        "words": pretrained,
    }
    results = {}
    for name, changes in cases.items():
        experiment = experiment_for(settings, **changes, dropout=0.0)
        model, stage = before_stage(experiment, name=None if name == "teacher" else name)
        for part in model.network.modules():
            if hasattr(part, "fit"):
                part.dropout = 0.0
        for size in (45, 1):  # Uneven shares of several passes each, and a process with nothing to do.
            results[f"{name} {size}"] = one_step(model, stage, torch.arange(size))
    return results


if __name__ == "__main__":
    settings, folder = json.loads(sys.argv[1]), Path(sys.argv[2])
    if not (folder / "died").exists():
        torch.save(first_steps(settings), folder / f"steps-{os.environ['RANK']}.pt")
        modalign.train(**settings, out=folder / "whole")
        compute = Gradients.compute

        def dying(gradients, items, step):
            if step == 2 and os.environ["RANK"] == "1":
                (folder / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return compute(gradients, items, step)

        Gradients.compute = dying
    modalign.train(**settings, out=folder / "killed")
