"""Run under torchrun by test_distributed.py: saves a step's gradients, then trains and is killed once."""

import json
import os
import signal
import sys
from pathlib import Path

import torch

import modalign
from modalign.training import loop
from modalign.training.captioning import Captioning
from modalign.training.contrastive import Contrastive
from tests.training.benches import bench_for, gradients_of


def first_steps(settings):
    results = {}
    for name, kind in {"retrieval": Contrastive, "caption": Captioning}.items():
        bench = bench_for(settings, objective=name, dropout=0.0)
        objective = kind(
            bench.new_model(bench.spec("perceiver", 4), 0), bench.corpus("train"), bench.corpus("val")
        )
        for size in (13, 1):  # Uneven shares, and a process with nothing to do.
            loss = loop.compute_gradients(objective, torch.arange(size), 0)
            results[f"{name} {size}"] = loss, gradients_of(objective)
    return results


if __name__ == "__main__":
    settings, folder = json.loads(sys.argv[1]), Path(sys.argv[2])
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        torch.save(first_steps(settings), folder / f"steps-{os.environ['RANK']}.pt")
        modalign.train(**settings, out=folder / "whole")
        step = loop.compute_gradients

        def dying(objective, items, number):
            if number == 2 and os.environ["RANK"] == "1":
                os.kill(os.getpid(), signal.SIGKILL)
            return step(objective, items, number)

        loop.compute_gradients = dying
    modalign.train(**settings, out=folder / "killed")
