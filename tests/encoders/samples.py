"""Raw inputs of different sizes, and tiny encoders that tests share and must not change."""

import functools

import numpy as np
import torch
from PIL import Image

from modalign.encoders import load_encoder
from modalign.encoders.base import ENCODERS
from tests.tiny_checkpoints import tiny_checkpoint

RATE = 16_000
OWN = [("scratch-text", "text"), ("lstm", "text"), ("scratch-image", "image"), ("scratch-audio", "audio")]
PRETRAINED_KINDS = {
    "text": ["bert", "sentence-transformers", "roberta", "t5", "llama", "siglip", "clip", "clap"],
    "image": ["vit", "dinov2", "mae", "resnet", "siglip", "clip", "timm", "timm-vit"],
    "audio": ["whisper", "wav2vec2", "ast", "clap"],
}
PRETRAINED = [(kind, modality) for modality, kinds in PRETRAINED_KINDS.items() for kind in kinds]


def kinds_of(modality):
    return [kind for kind, its_modality in OWN + PRETRAINED if its_modality == modality]


def picture(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), dtype=np.uint8))


def noise(samples):
    return 0.1 * np.random.default_rng(samples).standard_normal(samples, dtype=np.float32)


SAMPLES = {
    "text": ["a red circle", "the dog and the cat on a blue square", "cat"],
    "image": [picture(60, 40), picture(33, 70), picture(16, 16)],
    "audio": [(noise(samples), RATE) for samples in (9_000, 40_123, 700)],
}


def new_encoder(kind, modality, **options):
    if kind not in ENCODERS:
        return load_encoder(tiny_checkpoint(kind), modality, **{"precision": "float32", **options})
    small = {"text": {"max_length": 64}, "image": {"image_size": 32}, "audio": {"window": 50}}[modality]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return load_encoder(kind, modality, width=32, layers=2, **small, **options)


tiny_encoder = functools.cache(new_encoder)
