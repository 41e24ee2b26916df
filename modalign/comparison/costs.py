"""What a method costs to keep and to run. The encoders are the same for all, and are left out."""

import time
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from modalign.models.model import Model
from modalign.training.corpus import Corpus

SAMPLE_ITEMS = 32
REPEATS = 5


@torch.no_grad()
def measure_costs(model: Model, corpus: Corpus) -> dict[str, Any]:
    items = corpus.sample(model.spec.views[0], SAMPLE_ITEMS)
    batches = [
        corpus.batch(model, media, items[places]) for places, media in corpus.groups(items, model.device)
    ]

    def run() -> float:
        started = time.perf_counter()
        for batch in batches:
            model.alignment(batch)[0].cpu()  # Reading a result waits for a GPU.
        return time.perf_counter() - started

    with FlopCounterMode(display=False) as counter:
        run()
    fusion = model.alignment.fusion
    tokens_in = sum(int(encoded.tokens.mask.sum()) for batch in batches for encoded in batch.values())
    tokens_out = (
        sum(int(model.alignment.fuse(batch).mask.sum()) for batch in batches) if fusion else len(items)
    )
    counted = fusion or model.retrieval.shortcuts
    return {
        "parameters": sum(parameter.numel() for parameter in counted.parameters()),
        "tokens_in": round(tokens_in / len(items)),
        "tokens": round(tokens_out / len(items)),
        "inference_ms": 1000 * min(run() for _ in range(REPEATS)) / len(items),
        "inference_mflops": counter.get_total_flops() / 1e6 / len(items),
    }
