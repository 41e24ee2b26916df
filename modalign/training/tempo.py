"""Speech at another tempo, made from its cached frames. Without it, a model learns a small set by heart."""

import numpy as np
import torch

from modalign.encoders import Tokens
from modalign.features.dataset import Chunk
from modalign.hardware import upload

SPEEDS = (0.85, 1.15)
MAX_DELAY_FRAMES = 5  # So that the frames fall into other tokens.


def at_random_tempo(chunk: Chunk, seed: int, step: int) -> Chunk:
    random = np.random.default_rng([seed, step, 1])
    speed, delay = random.uniform(*SPEEDS), random.uniform(0, MAX_DELAY_FRAMES)
    return chunk._replace(
        features={name: _retimed(each, speed, delay) for name, each in chunk.features.items()}
    )


def _retimed(tokens: Tokens, speed: float, delay: float) -> Tokens:
    """Frames are repeated or left out, and the first one fills the delay."""
    leading, count = tokens.layout.leading, tokens.mask.shape[1]
    frames = torch.arange(leading - delay, count, speed).long().clamp(leading, count - 1)
    places = upload(torch.cat([torch.arange(leading), frames]), tokens.values.device)
    return Tokens(tokens.values[:, places], tokens.mask[:, places], tokens.layout)
