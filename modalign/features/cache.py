"""Frozen encoders run once: their tokens are kept on disk, keyed by the content of each input."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from modalign import distributed
from modalign.datasets.media import Media
from modalign.encoders import Encoder
from modalign.errors import ModalignError
from modalign.features.cache_folders import features_root, size_in_words
from modalign.features.store import FeatureStore, temporary_features
from modalign.features.table import Features
from modalign.progress import note, progress

PREPROCESSING_VERSION = 1  # Raise this when decoding or `prepare` changes what an encoder is fed.


class _Opened(Sequence[Any]):
    """Opens media only when their chunk comes up, so that embedded files never pile up in memory."""

    def __init__(self, inputs: Sequence[Media | str]) -> None:
        self.inputs = inputs

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[index] for index in range(*place.indices(len(self)))]
        entry = self.inputs[place]
        return entry if isinstance(entry, str) else entry.open()


def cached_features(encoder: Encoder, inputs: Sequence[Media | str], shared: bool = False) -> Features:
    """The output of `encoder.precompute` for each input, encoding only what is not cached yet.

    With `shared`, all of torchrun's processes make this call, and divide the work.
    """
    identity = encoder.cache_identity()
    if identity is None:
        with _encoding(encoder, inputs) as chunks:
            # A trainable encoder's rows are its raw inputs, which half precision may not hold.
            return temporary_features(
                chunks, features_root(), torch.float32 if encoder.trainable else torch.half
            )
    store = open_store(identity)
    keys = [content_key(entry) for entry in inputs]
    by_key = dict(zip(keys, inputs, strict=True))
    if shared and distributed.world_size() > 1:
        _fill(store, encoder, dict(list(by_key.items())[distributed.rank() :: distributed.world_size()]))
        distributed.barrier()
    _fill(store, encoder, by_key)  # After sharing, this finds work only where disks are not shared.
    return store.read(keys)


def open_store(identity: dict[str, Any]) -> FeatureStore:
    name = hashlib.sha256(json.dumps([PREPROCESSING_VERSION, identity], sort_keys=True).encode())
    return FeatureStore(features_root() / name.hexdigest()[:24], identity)


def content_key(entry: Media | str) -> bytes:
    return hashlib.sha256((entry if isinstance(entry, str) else entry.digest).encode()).digest()[:16]


def _fill(store: FeatureStore, encoder: Encoder, inputs: dict[bytes, Media | str]) -> None:
    """Chunks are stored whole, so a resumed fill forms the same batches, and rounds the same way."""
    known = store.places()
    keys = [key for key in inputs if key not in known]
    done = 0
    with _encoding(encoder, [inputs[key] for key in keys]) as chunks:
        for entries in chunks:
            if not done:
                _announce_size(store, encoder, entries, len(keys))
            store.append(keys[done : done + len(entries)], entries)
            done += len(entries)


@contextmanager
def _encoding(encoder: Encoder, inputs: Sequence[Media | str]) -> Iterator[Iterator[list[Tensor]]]:
    """Chunks of encoded inputs. The block, not the generator, owns the state that an error must undo."""
    with torch.no_grad(), progress(f"Encoding {encoder.modality}", len(inputs)) as advance:

        def chunks() -> Iterator[list[Tensor]]:
            for entries in encoder.eval().stream(_Opened(inputs), precompute=True):
                yield entries
                advance(len(entries))

        yield chunks()


def _announce_size(store: FeatureStore, encoder: Encoder, sample: list[Tensor], count: int) -> None:
    needed = torch.half.itemsize * sum(entry.numel() for entry in sample) * count // len(sample)
    free = shutil.disk_usage(store.folder).free
    size = size_in_words(needed)
    plan = f"Caching {count:,} {encoder.modality} inputs takes about {size} in {features_root()}"
    if needed > free:
        raise ModalignError(
            f"{plan}, where {size_in_words(free)} is free. "
            "Make room (see `modalign cache`), or set MODALIGN_CACHE to a folder on another disk."
        )
    note(f"{plan}.")
