"""Decode a sound file, or a stretch of it: with libsndfile, or with FFmpeg where that falls short."""

from __future__ import annotations  # Or `inspect.signature` fails on names that only mypy imports.

import functools
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modalign.datasets.limits import MAX_CLIP_FRAMES, MAX_CLIP_SECONDS, MAX_SAMPLE_RATE
from modalign.datasets.media import FileStatus, file_status

if TYPE_CHECKING:
    import numpy as np

File = Path | bytes
Blocks = Iterator[tuple["np.ndarray", int]]  # Mono samples, and their rate.

BLOCK_SAMPLES = 2**18
PREROLL_SECONDS = 0.5  # After a seek, a lossy decoder needs some frames to settle.
# FFmpeg's other formats include playlists, which open further files and URLs.
FFMPEG_FORMATS = "mov,aac,mp3,ogg,matroska,asf,amr,caf,wav"
PADDING_SECONDS = 0.15  # Two decoders may trim a lossy file's ends differently.
PADDING_SAMPLES = 5 * 576  # The same for low rates, where MP3 frames last long.
LOSSY_FORMATS = ("MP3", "OGG")
UNKNOWN_LENGTH_SECONDS = 1e12  # For a length that it cannot find, libsndfile gives 2**63 - 1 frames.
TOLERATED_SHARE = 0.01  # Many writers miscount by a header or a frame.


def decode(file: File) -> Blocks:
    if _needs_ffmpeg(file):
        return _ffmpeg_blocks(file, 0)
    with _libsndfile(file) as sound:
        limit = frame_limit(sound.samplerate)
        if sound.frames > limit and _has_frame(file, limit):
            check_length(sound.frames, sound.samplerate)
    return _libsndfile_blocks(file, 0)


def decode_from(file: File, start: float) -> Blocks:
    """The samples from `start` seconds on, without decoding those before."""
    needs_ffmpeg, _ = _survey(file)
    return _ffmpeg_blocks(file, start) if needs_ffmpeg else _libsndfile_blocks(file, start)


def duration(file: File) -> float:
    """The true length in seconds, whatever the header claims."""
    return _survey(file)[1]


def frame_limit(rate: int) -> int:
    if not 1 <= rate <= MAX_SAMPLE_RATE:
        raise ValueError(f"its sample rate, {rate:,} Hz, is outside the limits of 1 to {MAX_SAMPLE_RATE:,}.")
    return min(MAX_CLIP_SECONDS * rate, MAX_CLIP_FRAMES)


def check_length(frames: int, rate: int) -> None:
    limit = frame_limit(rate)
    if frames > limit:
        raise ValueError(f"it is longer than the limit of {limit / rate / 60:g} minutes. Cut it into clips.")


def _survey(file: File) -> tuple[bool, float]:
    """Whether it needs FFmpeg, and its duration. The segments of one recording share the answer."""
    if isinstance(file, bytes):
        return _survey_version.__wrapped__(file)
    return _survey_version(file, file_status(file))


@functools.lru_cache(maxsize=4096)
def _survey_version(file: File, status: FileStatus | None = None) -> tuple[bool, float]:
    if _needs_ffmpeg(file):
        return True, _packet_seconds(file)
    with _libsndfile(file) as sound:
        if _has_frame(file, sound.frames - 1):
            return False, sound.frames / sound.samplerate
    return False, sum(len(block) / rate for block, rate in _libsndfile_blocks(file, 0))


def _needs_ffmpeg(file: File) -> bool:
    """libsndfile has no AAC. It also stops early, without an error, in joined files and in a
    variable-rate MP3 that has no length tag."""
    if (len(file) if isinstance(file, bytes) else file.stat().st_size) == 0:
        raise ValueError("it is empty.")
    try:
        with _libsndfile(file) as sound:
            kind, stop = sound.format, sound.frames / sound.samplerate
            padding = max(PADDING_SECONDS, PADDING_SAMPLES / sound.samplerate)
    except ValueError:
        return True
    if stop == 0 or stop > UNKNOWN_LENGTH_SECONDS:
        return kind in ("WAV", "WAVEX", "OGG")
    if kind not in LOSSY_FORMATS:
        return False
    whole = stop * (1 + TOLERATED_SHARE) + padding
    try:
        # Counting packets is quick, but the bytes of a trailing tag can pass for some.
        decoded = accumulate(len(block) / rate for block, rate in _ffmpeg_blocks(file, 0))
        return _packet_seconds(file) > whole and any(seconds > whole for seconds in decoded)
    except ValueError:  # FFmpeg gets no further either.
        return False


@contextmanager
def _libsndfile(file: File) -> Iterator[Any]:
    import soundfile

    # A name that is not UTF-8 must go as bytes; Windows reads bytes in its legacy code page.
    source = io.BytesIO(file) if isinstance(file, bytes) else str(file) if os.name == "nt" else bytes(file)
    try:
        with soundfile.SoundFile(source) as sound:
            # soundfile seeks after each read of a seekable file, which restarts the MP3 decoder
            # with a click, and fails at the true end of a FLAC whose header claims more.
            sound.seekable = lambda: False
            yield sound
    except soundfile.LibsndfileError as error:
        raise ValueError(error.error_string) from error


def _libsndfile_blocks(file: File, start: float) -> Blocks:
    with _libsndfile(file) as sound:
        rate = sound.samplerate
        # Some codecs, such as GSM, cannot seek.
        if start > PREROLL_SECONDS and type(sound).seekable(sound):
            position = sound.seek(round((start - PREROLL_SECONDS) * rate))
        else:
            position = 0
        size = min(BLOCK_SAMPLES // sound.channels, rate) if start else BLOCK_SAMPLES // sound.channels
        try:
            # Blocks, because one `read()` allocates whatever the header claims. Reading past the last
            # frame fails on a FLAC that ends in a tag.
            while len(block := sound.read(min(size, sound.frames - position), "float32", always_2d=True)):
                if len(wanted := block[max(round(start * rate) - position, 0) :]):
                    yield wanted.mean(axis=1), rate
                position += len(block)
        except RuntimeError:  # libsndfile gives up on flaws that players pass over.
            if sound.format not in LOSSY_FORMATS:
                raise
            yield from _ffmpeg_blocks(file, max(start, position / rate), rate)


def _has_frame(file: File, index: int) -> bool:
    """Tell a clip that really is this long from one whose header only says so."""
    try:
        with _libsndfile(file) as sound:
            sound.seek(index)
            return len(sound.read(1)) == 1
    except ValueError:
        return False


@contextmanager
def _ffmpeg(file: File) -> Iterator[tuple[Any, Any]]:
    """The container, and its first sound track."""
    import av

    options = {"format_whitelist": FFMPEG_FORMATS, "protocol_whitelist": "none"}
    try:
        with (
            io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as source,
            av.open(source, "r", container_options=options) as container,
        ):
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise ValueError("it has no sound track that can be decoded.")
            yield container, container.streams.audio[0]
    except av.FFmpegError as error:
        raise ValueError(
            "it is damaged, or none of WAV, FLAC, MP3, Ogg, M4A and similar formats. "
            "If a player opens it, convert it with: ffmpeg -i INPUT OUTPUT.flac"
        ) from error


def _packet_seconds(file: File) -> float:
    """The length of all packets together. Nothing is decoded."""
    with _ffmpeg(file) as (container, track):
        ticks = sum(packet.duration or 0 for packet in container.demux(track) if not packet.is_discard)
        return float(ticks * track.time_base)


def _ffmpeg_blocks(file: File, start: float, rate: int = 0) -> Blocks:
    with _ffmpeg(file) as (container, track):
        frames = _frames(container, track)
        if (first := next(frames, None)) is None:
            return
        rate, position = rate or first.sample_rate, 0
        frame_limit(rate)
        # The clock of a joined Ogg file starts again with each part, so it cannot seek.
        if start > PREROLL_SECONDS and first.pts is not None and container.format.name != "ogg":
            origin = first.time
            container.seek(round((origin + start - PREROLL_SECONDS) / track.time_base), stream=track)
            frames = _frames(container, track)
            if (first := next(frames, None)) is None:
                return
            position = round((first.time - origin) * rate)
        for block in _as_floats(chain([first], frames), rate):
            if len(wanted := block[max(round(start * rate) - position, 0) :]):
                yield wanted, rate
            position += len(block)


def _frames(container: Any, track: Any) -> Iterator[Any]:
    import av

    for packet in container.demux(track):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if container.format.name != "mp3":  # There, the tags between joined files arrive as packets.
                raise


def _as_floats(frames: Iterator[Any], rate: int) -> Iterator[np.ndarray]:
    """The parts of a joined file may differ in rate and channels, and a resampler takes only one kind."""
    import av

    for _, part in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in chain(part, [None]):
            for floats in resampler.resample(frame):
                yield floats.to_ndarray().reshape(floats.samples, -1).mean(axis=1)
