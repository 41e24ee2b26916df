"""Sounds in any form, as mono float32 samples at the rate that an encoder wants."""

import functools
import io
import math
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modalign.datasets.limits import MAX_CLIP_FRAMES, MAX_CLIP_SECONDS, MAX_SAMPLE_RATE
from modalign.datasets.media import Media, as_array, as_media
from modalign.datasets.sound_length import check_whole
from modalign.errors import ModalignError

if TYPE_CHECKING:
    import numpy as np
    import torch

BLOCK_SAMPLES = 2**18
MAX_KERNEL_WEIGHTS = 2**21


def load_audio(source: Any, sample_rate: int = 16_000) -> "torch.Tensor":
    """Decode a path, bytes, `(samples, rate)` or a Hugging Face audio dict to a mono tensor [samples].

    A bare array or tensor is taken to be at `sample_rate` already. Integer samples are scaled to -1..1.
    """
    import numpy as np

    blocks = list(mono_blocks(as_media(source), sample_rate))
    return _resample(np.concatenate([block for block, _ in blocks]), blocks[0][1], sample_rate)


def mono_blocks(media: Media, assumed_rate: int = 16_000) -> Iterator[tuple["np.ndarray", int]]:
    """Yield a clip as `(samples, rate)` blocks. Running through them checks it, in little memory."""
    import numpy as np

    content = media.open()
    frames = 0
    try:
        is_file = isinstance(content, Path | bytes)
        for block, rate in _decode(content) if is_file else [_from_memory(content, assumed_rate)]:
            frames += len(block)
            _check_length(frames, rate)
            if not np.isfinite(block).all():
                raise ValueError("some samples are NaN or infinite.")
            yield block, rate
        if frames == 0:
            raise ValueError("it is empty.")
    except (ValueError, TypeError, OSError) as error:
        raise ModalignError(f"{media.name} cannot be read as a sound: {error}") from error


def _frame_limit(rate: int) -> int:
    if not 1 <= rate <= MAX_SAMPLE_RATE:
        raise ValueError(f"its sample rate, {rate:,} Hz, is outside the limits of 1 to {MAX_SAMPLE_RATE:,}.")
    return min(MAX_CLIP_SECONDS * rate, MAX_CLIP_FRAMES)


def _check_length(frames: int, rate: int) -> None:
    limit = _frame_limit(rate)
    if frames > limit:
        raise ValueError(f"it is longer than the limit of {limit / rate / 60:g} minutes. Cut it into clips.")


def _decode(content: Path | bytes) -> Iterator[tuple["np.ndarray", int]]:
    import soundfile

    try:
        with _open(content) as sound:
            rate, limit = sound.samplerate, _frame_limit(sound.samplerate)
            if sound.frames > limit and _has_frame(content, limit):
                _check_length(sound.frames, rate)
            # soundfile seeks after each read of a seekable file, which restarts the MP3 decoder
            # with a click, and fails at the true end of a FLAC whose header claims more.
            sound.seekable = lambda: False
            frames = 0
            # Blocks, because one `read()` allocates whatever the header claims.
            while len(block := sound.read(BLOCK_SAMPLES // sound.channels, "float32", always_2d=True)):
                frames += len(block)
                yield block.mean(axis=1), rate
            check_whole(content, sound, frames)
    except soundfile.LibsndfileError as error:
        raise ValueError(
            f"{error.error_string.rstrip('.')}. WAV, FLAC, MP3 and Ogg are read; convert other kinds, "
            "such as M4A, with: ffmpeg -i INPUT OUTPUT.flac"
        ) from error


def _open(content: Path | bytes) -> Any:
    import soundfile

    if (len(content) if isinstance(content, bytes) else content.stat().st_size) == 0:
        raise ValueError("it is empty.")
    return soundfile.SoundFile(io.BytesIO(content) if isinstance(content, bytes) else bytes(content))


def _has_frame(content: Path | bytes, index: int) -> bool:
    """Tell a clip that really is too long from one whose header only says so."""
    import soundfile

    try:
        with _open(content) as sound:
            sound.seek(index)
            sound.seekable = lambda: False
            return len(sound.read(1)) == 1
    except soundfile.LibsndfileError:
        return False


def _from_memory(content: Any, rate: Any) -> tuple["np.ndarray", int]:
    import numpy as np

    if isinstance(content, Mapping) and {"array", "sampling_rate"} <= set(content):
        content, rate = content["array"], content["sampling_rate"]
    elif isinstance(content, tuple | list) and len(content) == 2:
        first, second = content
        if isinstance(first, Real) != isinstance(second, Real):
            # scipy.io.wavfile and Gradio put the rate first.
            content, rate = (second, first) if isinstance(first, Real) else (first, second)

    samples = as_array(content)
    if samples.dtype.kind not in "uif" or samples.ndim not in (1, 2):
        raise TypeError("give a path, bytes, or (samples, rate) with samples of one or two dimensions.")
    if samples.size == 0:
        raise ValueError("it is empty.")
    _check_length(max(samples.shape), round(rate))

    silence, full_scale = 0, 1
    if samples.dtype.kind != "f":
        bits = samples.dtype.itemsize * 8
        if bits == 64:  # No recording has 64 bits: these were Python integers.
            bits = 16 if np.abs(samples).max() <= 2**15 else 32
        full_scale = 2 ** (bits - 1)
        silence = full_scale if samples.dtype.kind == "u" else 0
    scaled = (samples.astype(np.float32) - silence) / full_scale
    # Libraries disagree on the order of the axes, but there are fewer channels than frames.
    return scaled if scaled.ndim == 1 else scaled.mean(axis=int(np.argmin(scaled.shape))), round(rate)


def _resample(samples: "np.ndarray", rate: int, target_rate: int) -> "torch.Tensor":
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
def _resampler(down: int, up: int) -> "torch.nn.Module":
    from torchaudio.transforms import Resample

    return Resample(down, up)
