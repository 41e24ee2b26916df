"""Files to a trained model, and single training steps."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import open_clip
import torch
from flamingo_pytorch import PerceiverResampler
from PIL import Image
from torch import nn

import modalign
from modalign.datasets import Pairs
from modalign.encoders import Tokens
from modalign.fusion import Perceiver
from modalign.hardware import autocast, compute_dtype
from scripts.benchmark.timing import OURS, Row

CPU = torch.device("cpu")
EPOCHS = 20
TRAINING_ITEMS = 600
PEER_BATCH = 32


def pictures_only(pairs: Pairs) -> Pairs:
    return replace(pairs, items=[replace(item, media={"image": item.media["image"]}) for item in pairs.items])


def files_to_model(pairs: Pairs, folder: Path) -> Iterator[Row]:
    train = pictures_only(pairs).split("train")[:TRAINING_ITEMS]
    items = train + pictures_only(pairs).split("val")[: TRAINING_ITEMS // 6]
    items += pictures_only(pairs).split("test")[:2]  # Without a test split, val would become it.
    rows = [
        {"image": item.media["image"].open(), "caption": list(item.captions), "split": item.split}
        for item in items
    ]

    def ours() -> dict[str, Any]:
        with patch.dict(os.environ, MODALIGN_CACHE=str(folder / "cold")):
            return modalign.evaluate(
                modalign.train(rows, epochs=EPOCHS, out=folder / "model"), rows, split="val"
            )

    # Towers of the same size as DINOv2-small and MiniLM. Random weights take the same time.
    vision = {"width": 384, "layers": 12, "patch_size": 14, "image_size": 224}
    text = {"width": 384, "layers": 6, "heads": 12, "context_length": 32}
    peer = open_clip.CLIP(256, vision, text).requires_grad_(False)
    heads = [peer.visual.proj.requires_grad_(), peer.text_projection.requires_grad_()]
    optimizer, transform = torch.optim.AdamW(heads), open_clip.image_transform(224, is_train=True)

    def peer_step(dtype: torch.dtype) -> None:
        batch = train[:PEER_BATCH]
        pixels = torch.stack([transform(Image.open(item.media["image"].open())) for item in batch])
        with autocast(CPU, dtype):
            loss = open_clip.ClipLoss()(
                *peer(pixels, open_clip.tokenize([item.captions[0] for item in batch], 32))
            )
        loss.backward()
        optimizer.step()

    for dtype in (torch.float32, compute_dtype("auto", CPU)):  # A cold step must not be extrapolated.
        peer_step(dtype)
    best = "open_clip, best dtype, a caption a picture"
    yield Row(
        f"{len(train)} pictures to a trained perceiver, {EPOCHS} epochs, cold cache",
        ours,
        {"open_clip": partial(peer_step, torch.float32)},
        lambda results: f"our mean recall on validation {results[OURS]['mean_recall']:.1f}",
        {best: partial(peer_step, compute_dtype("auto", CPU))},
        {
            "open_clip": EPOCHS * sum(len(item.captions) for item in train) / PEER_BATCH,
            best: EPOCHS * len(train) / PEER_BATCH,
        },
        once=True,
    )


def perceiver_step(pairs: Pairs, folder: Path) -> Iterator[Row]:
    """Both are 384 wide, with 2 layers, 6 heads and 16 latents. The peer has no anchors, so ours has none."""
    features, native = torch.randn(64, 257, 384), compute_dtype("auto", CPU)
    ours = Perceiver({"image": 384}, 384, 16, width=384, layers=2, heads=6, anchored=False)
    peer = PerceiverResampler(dim=384, depth=2, heads=6, num_latents=16, num_media_embeds=1)
    optimizers = {module: torch.optim.AdamW(module.parameters(), fused=True) for module in (ours, peer)}

    def step(module: nn.Module, dtype: torch.dtype) -> int:
        given = features.to(dtype)
        with autocast(CPU, dtype):
            output = ours({"image": Tokens.unmasked(given)}).values if module is ours else peer(given)
        module.zero_grad()
        output.float().square().mean().backward()
        optimizers[module].step()
        return sum(parameter.numel() for parameter in module.parameters())

    yield Row(
        "One perceiver step, 64 items of 257 tokens",
        partial(step, ours, native),
        {"flamingo-pytorch": partial(step, peer, torch.float32)},
        lambda results: f"parameters: ours {results[OURS]:,}, the peer's {results['flamingo-pytorch']:,}",
        {"flamingo-pytorch, best dtype": partial(step, peer, native)},
    )
