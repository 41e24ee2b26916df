"""Captions, conversations, picture and sound decoding, and generated scenes. None of it imports torch."""

from typing import TYPE_CHECKING

from modalign.lazy import lazy_attributes

if TYPE_CHECKING:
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

_HOMES = {
    "Item": "items:Item",
    "Media": "media:Media",
    "Pairs": "items:Pairs",
    "ReadOptions": "options:ReadOptions",
    "as_media": "media:as_media",
    "describe": "inspection:describe",
    "generate_scenes": "scenes:generate_scenes",
    "inspect_data": "inspection:inspect_data",
    "load_audio": "audio:load_audio",
    "load_image": "images:load_image",
    "load_pairs": "loading:load_pairs",
    "modality_of": "modality:modality_of",
}
__getattr__, __dir__ = lazy_attributes(__name__, __all__, _HOMES)
