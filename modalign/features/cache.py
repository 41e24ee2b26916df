"""Frozen encoders run once: their tokens are kept on disk, keyed by the content of each input."""

import hashlib
import json
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modalign import distributed
from modalign.datasets.media import Media
from modalign.encoders import Encoder, Tokens
from modalign.errors import ModalignError
from modalign.features.store import FeatureStore, features_root, size_in_words
from modalign.hardware import upload
from modalign.progress import note, progress

PREPROCESSING_VERSION = 1  # Raise this when decoding or `prepare` changes what an encoder is fed.
UPLOAD_BYTES = 2**26


@dataclass(frozen=True)
class Features:
    """Entry i is the rows `starts[i]` to `starts[i] + lengths[i]` of `table`, which may be on disk."""

    table: Tensor
    starts: Tensor
    lengths: Tensor

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def bytes(self) -> int:
        return int(self.lengths.sum()) * self.table[:1].nbytes

    def subset(self, entries: Tensor) -> Features:
        return Features(self.table, self.starts[entries], self.lengths[entries])

    def take(self, entries: Tensor, device: torch.device) -> Tokens:
        """A batch on `device`, in the stored dtype. Padding repeats an entry's last row."""
        lengths = self.lengths[entries, None]
        places = torch.arange(int(lengths.max()))
        rows = (self.starts[entries, None] + torch.minimum(places, lengths - 1)).flatten()
        # Pinned, the copy to the GPU runs while the next part of the batch is gathered.
        values = torch.empty(
            (len(rows), *self.table.shape[1:]),
            dtype=self.table.dtype,
            device=self.table.device,
            pin_memory=self.table.is_cpu and device.type == "cuda",
        )
        torch.index_select(self.table, 0, upload(rows, self.table.device), out=values)
        values = upload(values, device).unflatten(0, (len(lengths), -1))
        return Tokens(values, upload(places < lengths, device))

    def resident_on(self, device: torch.device) -> Features:
        """A copy on the GPU, if that leaves most of its free memory to training."""
        if device.type != "cuda" or not self.table.is_cpu or not len(self):
            return self
        if self.bytes > torch.cuda.mem_get_info(device)[0] / 4:
            return self
        starts = self.lengths.cumsum(0) - self.lengths
        rows = (self.starts - starts).repeat_interleave(self.lengths) + torch.arange(int(self.lengths.sum()))
        parts = rows.split(max(UPLOAD_BYTES // self.table[:1].nbytes, 1))
        return Features(torch.cat([self.table[part].to(device) for part in parts]), starts, self.lengths)


def cached_features(encoder: Encoder, inputs: Sequence[Media | str], shared: bool = False) -> Features:
    """The output of `encoder.precompute` for each input, encoding only what is not cached yet.

    With `shared`, all of torchrun's processes make this call, and divide the work.
    """
    identity = encoder.cache_identity()
    if identity is None:
        with _encoding(encoder, _Opened(inputs, verify=False)) as chunks:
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
    # After sharing, this finds work only where disks are not shared. It repeats if the cache is cleared.
    while (stored := store.read(keys)) is None:
        _fill(store, encoder, by_key)
    rows, starts, lengths = stored
    return Features(_as_tensor(rows), torch.tensor(starts), torch.tensor(lengths))


def temporary_features(
    chunks: Iterable[Sequence[Tensor]], folder: Path, dtype: torch.dtype = torch.half
) -> Features:
    """Features for one run, in a nameless file that vanishes with the process, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    counts: list[int] = []
    with tempfile.TemporaryFile(dir=folder) as file:
        for entries in chunks:
            rows = _stored_form(entries, dtype)
            file.write(rows.data)
            counts += [len(entry) for entry in entries]
        file.flush()
        table = _as_tensor(np.memmap(file, rows.dtype, mode="r", shape=(sum(counts), *rows.shape[1:])))
    lengths = torch.tensor(counts)
    return Features(table, lengths.cumsum(0) - lengths, lengths)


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
    with _encoding(encoder, _Opened([inputs[key] for key in keys], verify=True)) as chunks:
        for entries in chunks:
            if not done:
                _announce_size(store, encoder, entries, len(keys))
            chunk_keys = keys[done : done + len(entries)]
            for key in chunk_keys:
                if isinstance(source := inputs[key], Media):
                    source.check_untouched()  # Or other content would be cached under this key.
            store.append(chunk_keys, [len(entry) for entry in entries], _stored_form(entries, torch.half))
            done += len(entries)


class _Opened(Sequence[Any]):
    """Opens media only when their chunk comes up, so that embedded files never pile up in memory."""

    def __init__(self, inputs: Sequence[Media | str], verify: bool) -> None:
        self.inputs = inputs
        self.verify = verify

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[index] for index in range(*place.indices(len(self)))]
        entry = self.inputs[place]
        if isinstance(entry, str):
            return entry
        return entry.open_unchanged() if self.verify else entry.open()


@contextmanager
def _encoding(encoder: Encoder, inputs: _Opened) -> Iterator[Iterator[list[Tensor]]]:
    """Chunks of encoded inputs. The block, not the generator, owns the state that an error must undo."""
    with torch.no_grad(), progress(f"Encoding {encoder.modality}", len(inputs)) as advance:

        def chunks() -> Iterator[list[Tensor]]:
            for entries in encoder.eval().stream(inputs, precompute=True):
                yield entries
                advance(len(entries))

        yield chunks()


def _announce_size(store: FeatureStore, encoder: Encoder, sample: list[Tensor], count: int) -> None:
    needed = torch.half.itemsize * sum(entry.numel() for entry in sample) * count // len(sample)
    features_root().mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(store.folder if store.folder.is_symlink() else features_root()).free
    size = size_in_words(needed)
    plan = f"Caching {count:,} {encoder.modality} inputs takes about {size} in {features_root()}"
    if needed > free:
        raise ModalignError(
            f"{plan}, where {size_in_words(free)} is free. "
            "Make room (see `modalign cache`), or set MODALIGN_CACHE to a folder on another disk."
        )
    note(f"{plan}.")


def _stored_form(entries: Sequence[Tensor], dtype: torch.dtype) -> np.ndarray:
    rows = torch.cat(list(entries))
    if rows.is_floating_point():
        rows = rows.to(dtype)
        if not rows.isfinite().all():
            raise ModalignError(
                "An encoder gave a value that is NaN, or above the 65,504 that the feature cache holds. "
                "Scale its inputs down in `prepare`."
            )
    return rows.cpu().numpy()


def _as_tensor(rows: np.ndarray) -> Tensor:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch has no read-only tensors.
        return torch.from_numpy(rows)
