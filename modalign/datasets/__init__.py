"""Captions, conversations, picture and sound decoding, and generated scenes. None of it imports torch."""

from modalign.datasets.audio import load_audio
from modalign.datasets.images import load_image
from modalign.datasets.inspection import describe, inspect_data
from modalign.datasets.items import Item, Pairs
from modalign.datasets.loading import load_pairs
from modalign.datasets.media import Media, as_media
from modalign.datasets.modality import modality_of
from modalign.datasets.options import ReadOptions
from modalign.datasets.scenes import generate_scenes

__all__ = [
    "Item",
    "Media",
    "Pairs",
    "ReadOptions",
    "as_media",
    "describe",
    "generate_scenes",
    "inspect_data",
    "load_audio",
    "load_image",
    "load_pairs",
    "modality_of",
]
