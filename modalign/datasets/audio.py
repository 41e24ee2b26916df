"""Sounds in any form, as mono float32 samples at the rate that an encoder wants."""

from __future__ import annotations  # Or `inspect.signature` fails on names that only mypy imports.

import functools
import hashlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modalign.datasets.limits import MAX_ARRAY_CHANNELS
from modalign.datasets.media import Media, as_array, as_media, split_clip
from modalign.datasets.sound_files import Blocks, check_length, decode, decode_from, duration, frame_limit
from modalign.errors import ModalignError

if TYPE_CHECKING:
    import numpy as np
    import torch

MAX_KERNEL_WEIGHTS = 2**21
MAX_FLOAT_PEAK = 8  # Mixing and lossy decoding overshoot 1, but not this far.
MIN_ARRAY_RATE = 100  # A smaller number beside the samples is a label, a duration or kHz.
ROUNDING_SECONDS = 0.05
MAX_OVERRUN_SECONDS = 0.5  # Annotations often end a little after their recording.
ALREADY_CUT_TOLERANCE = 0.1  # As a share of the segment's length.


class Segment(Media):
    """The stretch of `recording` from `start` to `end`, in seconds. With no `end`, the rest of it."""

    modality = "audio"

    def __init__(self, media: Any, start: float, end: float | None = None) -> None:
        self.recording = as_media(media)
        self.start, self.end = float(start), None if end is None else float(end)
        until = "its end" if self.end is None else f"{self.end:.10g} s"
        super().__init__(f"{self.recording.name} from {self.start:.10g} s to {until}")
        if not 0 <= self.start < math.inf or not (self.end is None or self.start < self.end < math.inf):
            raise ModalignError(
                f"{self.name} is no segment: it must start at 0 or later, and end after that."
            )

    def open(self) -> Segment:
        """Itself: `load_audio` does the cutting."""
        self.recording.open()
        return self

    def open_unchanged(self) -> Segment:
        self.recording.open_unchanged()
        return self

    def check_untouched(self) -> None:
        self.recording.check_untouched()

    @property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.recording.digest} {self.start!r} {self.end!r}".encode()).hexdigest()

    def bounds(self, length: float) -> tuple[float, float | None]:
        """What to read of a recording that is `length` seconds long."""
        if self.end is not None and self.end > length + ROUNDING_SECONDS:
            wanted = self.end - self.start
            # Data sets such as MusicCaps ship cut clips, with their times in the original video.
            if abs(length - wanted) <= max(ALREADY_CUT_TOLERANCE * wanted, 2 * ROUNDING_SECONDS):
                return 0, None
        if self.start >= length or (self.end or 0) > length + MAX_OVERRUN_SECONDS:
            raise ValueError(f"it lies outside the recording, which is {length:.2f} s long.")
        return self.start, self.end


def load_audio(source: Any, sample_rate: int = 16_000) -> torch.Tensor:
    """Decode a path, bytes, `(samples, rate)` or a Hugging Face audio dict to a mono tensor [samples].

    A bare array or tensor is taken to be at `sample_rate` already. Integer samples are scaled to -1..1.
    """
    import numpy as np

    blocks = list(mono_blocks(source, sample_rate))
    return _resample(np.concatenate([block for block, _ in blocks]), blocks[0][1], sample_rate)


def mono_blocks(source: Any, assumed_rate: int = 16_000) -> Blocks:
    """Yield a clip as `(samples, rate)` blocks. Running through them checks it, in little memory."""
    import numpy as np

    media = as_media(source)
    content = media.open()
    frames = 0
    try:
        for block, rate in _blocks(content, assumed_rate):
            frames += len(block)
            check_length(frames, rate)
            if not np.isfinite(block).all():
                raise ValueError("some samples are NaN or infinite.")
            yield block, rate
        if frames == 0:
            raise ValueError("it is empty.")
    except (ValueError, TypeError, OSError) as error:
        raise ModalignError(f"{media.name} cannot be read as a sound: {error}") from error


def _blocks(content: Any, assumed_rate: int) -> Blocks:
    if isinstance(content, Segment):
        return _segment_blocks(content, assumed_rate)
    if isinstance(content, Path | bytes):
        return decode(content)
    return iter([_from_memory(content, assumed_rate)])


def _segment_blocks(segment: Segment, assumed_rate: int) -> Blocks:
    recording = segment.recording.open()
    if isinstance(recording, Path | bytes):
        start, end = segment.bounds(duration(recording))
        blocks = decode_from(recording, start)
    else:
        samples, rate = _from_memory(recording, assumed_rate)
        start, end = segment.bounds(len(samples) / rate)
        blocks = iter([(samples[round(start * rate) :], rate)])
    taken = 0
    for block, rate in blocks:
        missing = len(block) + 1 if end is None else round(end * rate) - round(start * rate) - taken
        yield block[:missing], rate
        if missing <= len(block):
            return
        taken += len(block)


def _from_memory(content: Any, rate: Any) -> tuple[np.ndarray, int]:
    import numpy as np

    if isinstance(content, Mapping) and {"array", "sampling_rate"} <= set(content):
        content, rate = content["array"], content["sampling_rate"]
    elif clip := split_clip(content):
        content, rate = clip
    if not MIN_ARRAY_RATE <= float(rate) < math.inf:
        raise ValueError(f"{rate} is no sample rate. Give (samples, rate), with the rate in Hz.")
    rate = round(float(rate))
    frame_limit(rate)

    if isinstance(content, list | tuple) and len(content) > 1 and getattr(content[0], "ndim", 0) > 0:
        raise TypeError(
            "several arrays may be several clips or one clip's channels. "
            "Give a list of (samples, rate) for clips, or stack the channels into one array."
        )
    samples = as_array(content)
    if samples.dtype.kind not in "uif" or samples.ndim not in (1, 2):
        raise TypeError("give a path, bytes, or (samples, rate) with samples of one or two dimensions.")
    if samples.size == 0:
        raise ValueError("it is empty.")
    if samples.ndim == 2 and min(samples.shape) > MAX_ARRAY_CHANNELS:
        raise ValueError(
            f"its shape {samples.shape} may be several clips or over {MAX_ARRAY_CHANNELS} channels. "
            "Give a list of (samples, rate) for clips, or average the channels."
        )
    silence, full_scale = _sample_scale(samples)
    scaled = (samples.astype(np.float32) - silence) / full_scale
    # Libraries disagree on the order of the axes, but there are fewer channels than frames.
    return scaled if scaled.ndim == 1 else scaled.mean(axis=int(np.argmin(scaled.shape))), rate


def _sample_scale(samples: np.ndarray) -> tuple[int, int]:
    """The value of silence, and the distance from it to full scale. The values must fit their type."""
    low, high = float(samples.min()), float(samples.max())
    peak, bits = max(-low, high), samples.dtype.itemsize * 8
    silence, full_scale = 0, 2 ** (bits - 1)
    if samples.dtype.kind == "f":
        full_scale, fits = 1, not MAX_FLOAT_PEAK < peak < math.inf
    elif samples.dtype.kind == "u":
        silence, fits = full_scale, bits < 64 and high >= full_scale / 2
    elif bits == 64 and peak <= 2**15:  # No recording has 64 bits: these were Python integers.
        full_scale, fits = 2**15, low < 0 or high == 0
    elif bits >= 32:
        # Readers put 16 or 24 bits at the top of 32, which leaves the lowest byte zero.
        full_scale, fits = 2**31, peak <= 2**31 and (peak > 2**23 or not (samples % 256).any())
    else:
        fits = True
    if not fits:
        raise ValueError(
            f"its {samples.dtype} samples range from {low:g} to {high:g}, which leaves their scale unknown. "
            "Give floats in -1..1; for 16-bit values, divide by 32768."
        )
    return silence, full_scale


def _resample(samples: np.ndarray, rate: int, target_rate: int) -> torch.Tensor:
    import torch

    if rate == target_rate:
        return torch.from_numpy(samples)
    common = math.gcd(rate, target_rate)
    down, up = rate // common, target_rate // common
    if down * up > MAX_KERNEL_WEIGHTS:
        # torchaudio's kernel has down x up weights: gigabytes for 44,101 Hz. SciPy's grows with their sum.
        from scipy.signal import resample_poly

        return torch.from_numpy(resample_poly(samples, up, down)).float()
    with torch.autocast("cpu", enabled=False):
        return _resampler(down, up)(torch.from_numpy(samples))


@functools.lru_cache(maxsize=16)
def _resampler(down: int, up: int) -> torch.nn.Module:
    from torchaudio.transforms import Resample

    return Resample(down, up)
