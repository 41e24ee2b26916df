"""One training step of a perceiver."""

from collections.abc import Iterator
from functools import partial

import torch
from flamingo_pytorch import PerceiverResampler
from torch import nn

from modalign.encoders import Tokens
from modalign.fusion import Perceiver
from modalign.hardware import autocast
from scripts.benchmark.inputs import Setup
from scripts.benchmark.timing import OURS, Row


def perceiver_step(setup: Setup) -> Iterator[Row]:
    """Both are 384 wide, with 2 layers, 6 heads and 16 latents. The peer has no anchors, so ours has none."""
    features = torch.randn(64, 257, 384, dtype=setup.dtype)
    ours = Perceiver({"image": 384}, 384, 16, width=384, layers=2, heads=6, anchored=False)
    peer = PerceiverResampler(dim=384, depth=2, heads=6, num_latents=16, num_media_embeds=1)
    optimizers = {module: torch.optim.AdamW(module.parameters(), fused=True) for module in (ours, peer)}

    def step(module: nn.Module) -> int:
        with autocast(setup.device, setup.dtype):
            output = ours({"image": Tokens.unmasked(features)}).values if module is ours else peer(features)
        module.zero_grad()
        output.float().square().mean().backward()
        optimizers[module].step()
        return sum(parameter.numel() for parameter in module.parameters())

    yield Row(
        "One perceiver step, 64 items of 257 tokens",
        partial(step, ours),
        {"flamingo-pytorch": partial(step, peer)},
        lambda results: f"parameters: ours {results[OURS]:,}, the peer's {results['flamingo-pytorch']:,}",
    )
