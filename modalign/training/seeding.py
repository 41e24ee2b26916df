"""Random state: a function of the keys that it is given, and never the caller's."""

from contextlib import AbstractContextManager

import numpy as np
import torch


def seed_torch(device: torch.device, *keys: int) -> None:
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type != "cpu":
        torch.manual_seed(seed)


def own_random_state(device: torch.device) -> AbstractContextManager[None]:
    """Give the caller's random state back at the end."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
