"""Find re-saved, resized, mirrored and re-encoded copies, so that carving keeps them together.

A signature is a short int8 vector with a norm of 127. Copies have a high cosine, and the products of
such integers are exact, so the search gives the same groups on every machine.
"""

from __future__ import annotations  # Or `inspect.signature` fails on names that only mypy imports.

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from PIL import Image

from modalign.datasets.items import Item
from modalign.datasets.messages import counted, examples
from modalign.datasets.split_names import SPLITS
from modalign.datasets.splits import DisjointSets, training_groups

if TYPE_CHECKING:
    import numpy as np

MIN_COSINE = {"image": 0.93, "audio": 0.88}
SURE_COSINE = 0.99
SIGNATURE_NORM = 127

PICTURE_SIDE = 64  # Decoding any smaller shifts the edges of a JPEG whose size is no multiple of 8.
THUMBNAIL_SIDE = 32
BRIGHTNESS_FREQUENCIES, COLOUR_FREQUENCIES = 10, 5
MIN_PICTURE_DETAIL = 1.0

FRAME_SECONDS = 0.032
BAND_EDGES_HZ = [800 * 1.07**band - 700 for band in range(25)]  # Even in mel, and within an 8 kHz file.
SOUND_STEPS = 12
QUIET = 1e-3  # Relative to the mean energy. Codecs change whatever is quieter.
MIN_SOUND_DETAIL = 0.05

HASH_TABLES, HASH_BITS, NEIGHBOURS = 32, 32, 4


def picture_signature(picture: Image.Image) -> bytes | None:
    """The lowest frequencies of brightness and colour, as in a perceptual hash. A plain picture has none."""
    import numpy as np

    thumbnail = picture.resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR, reducing_gap=4)
    planes = np.asarray(thumbnail.convert("YCbCr"), float).transpose(2, 0, 1)
    steps = np.arange(BRIGHTNESS_FREQUENCIES)
    basis = np.cos(np.pi * steps[:, None] * (np.arange(THUMBNAIL_SIDE) + 0.5) / THUMBNAIL_SIDE)
    # A photo's amplitudes fall as 1/frequency. Unweighted, all photos of sky above ground would be alike.
    spectra = basis @ planes @ basis.T * np.hypot(steps[:, None], steps) / THUMBNAIL_SIDE**2
    colour = spectra[1:, :COLOUR_FREQUENCIES, :COLOUR_FREQUENCIES]
    vector = np.concatenate([spectra[0].ravel(), 2 * colour.ravel()])
    return _quantise(vector) if np.linalg.norm(vector) >= MIN_PICTURE_DETAIL else None


def _mirrored(signatures: list[bytes]) -> list[bytes]:
    """Those of the same pictures flipped left to right, which negates the odd horizontal frequencies."""
    import numpy as np

    sides = BRIGHTNESS_FREQUENCIES, COLOUR_FREQUENCIES, COLOUR_FREQUENCIES
    signs = np.concatenate([np.tile((-1) ** np.arange(side), side) for side in sides]).astype("int8")
    return [(np.frombuffer(signature, "int8") * signs).tobytes() for signature in signatures]


def sound_signature(blocks: Iterable[tuple[np.ndarray, int]]) -> bytes | None:
    """How the energy in each band changes from the clip's start to its end. A steady tone has none."""
    import numpy as np

    energies = _band_energies(blocks)
    if len(energies) < SOUND_STEPS or not energies.any():
        return None
    # Triangular windows, so that a codec's small delay changes little.
    positions = np.linspace(0, SOUND_STEPS + 1, len(energies))
    windows = np.maximum(0, 1 - np.abs(positions - np.arange(1, SOUND_STEPS + 1)[:, None]))
    steps = windows @ energies / windows.sum(axis=1, keepdims=True)
    levels = np.log(steps + QUIET * energies.mean())
    # Differences along both axes take out the broad shape, which two utterances of one word share.
    changes = np.diff(np.diff(levels, axis=0), axis=1)
    return _quantise(changes.ravel()) if changes.std() >= MIN_SOUND_DETAIL else None


def _band_energies(blocks: Iterable[tuple[np.ndarray, int]]) -> np.ndarray:
    """[frames, bands], in seconds and hertz, so that the sample rate does not matter."""
    import numpy as np

    energies, waiting = [np.empty((0, len(BAND_EDGES_HZ) - 1))], np.empty(0, "float32")
    for block, rate in blocks:
        size = max(4, round(FRAME_SECONDS * rate))
        waiting = np.concatenate([waiting, block])
        if len(waiting) < size:
            continue
        frames = np.lib.stride_tricks.sliding_window_view(waiting, size)[:: size // 3]
        waiting = waiting[len(frames) * (size // 3) :]
        bands = np.searchsorted(BAND_EDGES_HZ, np.fft.rfftfreq(size, 1 / rate))
        in_band = bands[bands < len(BAND_EDGES_HZ), None] == np.arange(1, len(BAND_EDGES_HZ))
        spectra = np.fft.rfft(frames * np.hanning(size))[:, : len(in_band)]
        energies.append(np.abs(spectra) ** 2 @ in_band)
    return np.concatenate(energies)


def _quantise(vector: np.ndarray) -> bytes:
    return (vector * (SIGNATURE_NORM / (vector @ vector) ** 0.5)).round().astype("int8").tobytes()


def group_near_copies(items: list[Item], signatures: Mapping[str, bytes], notes: list[str]) -> list[Item]:
    """Put training items that are near-copies in one group. `signatures` are by the media's digest."""
    if not signatures:
        return items
    groups = training_groups(items)
    group_of = {
        (modality, media.digest): str(number)
        for number, group in enumerate(groups)
        for index in group.indices
        for modality, media in items[index].attachments
        if media.digest in signatures
    }
    matches = []
    for modality, least in MIN_COSINE.items():
        digests = sorted(digest for kind, digest in group_of if kind == modality)
        owners, vectors = (
            [group_of[modality, each] for each in digests],
            [signatures[each] for each in digests],
        )
        if modality == "image":
            owners, vectors = owners * 2, vectors + _mirrored(vectors)
        matches += [
            (cosine, owners[one], owners[other]) for cosine, one, other in similar_pairs(vectors, least)
        ]

    # Each of many look-alikes is near the next, and they would chain into one group. So the nearest are
    # joined first, and only up to a size that still leaves something to carve.
    limit = max(2, min(len(groups) // 3, max(50, len(groups) // 20)))
    limit_if_sure = max(limit, 2 * len(groups) // 3)
    sets, sizes = DisjointSets(), Counter(map(str, range(len(groups))))
    left = len(groups)
    for cosine, *ends in sorted(matches, reverse=True):
        one, other = map(sets.find, ends)
        size = sizes[one] + sizes[other]
        if (
            one != other
            and left > len(SPLITS)
            and size <= (limit_if_sure if cosine >= SURE_COSINE else limit)
        ):
            sizes[sets.join([one, other])] = size
            left -= 1

    items, names = list(items), []
    for number, group in enumerate(groups):
        if sizes[root := sets.find(str(number))] > 1:
            for index in group.indices:
                items[index] = replace(items[index], groups=(*items[index].groups, f"near-copies {root}"))
                names.append(items[index].name)
    if names:
        notes.append(
            f"Near-copies are kept in one split: {counted(len(names), 'item')} ({examples(sorted(names))})."
        )
    return items


def similar_pairs(signatures: list[bytes], least: float) -> list[tuple[float, int, int]]:
    """`(cosine, index, index)` for signatures with a cosine of at least `least`, in O(n log n).

    Locality-sensitive hashing: sorted by the signs of random projections, similar vectors tend to lie next
    to each other. Each is compared with a few neighbours in each of several such orders.
    """
    import numpy as np

    if len(signatures) < 2:
        return []
    vectors = np.frombuffer(b"".join(signatures), "int8").reshape(len(signatures), -1)
    found: dict[tuple[int, ...], float] = {}
    for table in range(HASH_TABLES):
        random = hashlib.shake_128(b"table %d" % table).digest(vectors.shape[1] * HASH_BITS)
        planes = np.frombuffer(random, "int8").reshape(-1, HASH_BITS).astype("float32")
        order = np.argsort(np.packbits(vectors @ planes > 0, axis=1).view(">u4")[:, 0], kind="stable")
        ordered = vectors[order].astype("float32")
        squares = np.einsum("nd,nd->n", ordered, ordered).astype(float)
        for gap in range(1, NEIGHBOURS + 1):
            products = np.einsum("nd,nd->n", ordered[:-gap], ordered[gap:])
            cosines = products / np.sqrt(squares[:-gap] * squares[gap:])
            near = np.flatnonzero(cosines >= least)
            ends = np.sort([order[near], order[near + gap]], axis=0).tolist()
            found.update(zip(zip(*ends, strict=True), cosines[near].tolist(), strict=True))
    return [(cosine, first, second) for (first, second), cosine in found.items()]
