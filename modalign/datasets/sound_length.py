"""Whether a sound file gave all of its samples. libsndfile stops early without an error."""

import io
import re
from pathlib import Path
from typing import IO, Any

TOLERATED_SHARE = 0.01  # Many writers miscount by a header or a frame.
MP3_PADDING_BYTES = 3_000  # The last two frames may hold only padding, and stay unread.
OGG_PAGE_HEADER_BYTES = 27

_MP3_FRAME_OR_TAG = re.compile(rb"\xff[\xe0-\xff]|ID3")


def check_whole(content: Path | bytes, sound: Any, frames_read: int) -> None:
    """Raise a ValueError if the open `sound`, now read to its end, holds more than it gave."""
    with _opened(content) as file:
        if sound.format == "MP3":
            has_more = frames_read == sound.frames and _goes_on(file)
        else:
            has_more = "Junk after the last page" in sound.extra_info and _is_chained(file)
    if has_more:
        raise ValueError(
            f"only its first {frames_read / sound.samplerate:.1f} s can be decoded: it lacks a length tag, "
            "or is several files joined. Convert it with: ffmpeg -i INPUT OUTPUT.flac"
        )


def _opened(content: Path | bytes) -> IO[bytes]:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def _goes_on(mp3: IO[bytes]) -> bool:
    """libsndfile stops at the estimated length, which can be a fraction of a variable-rate clip."""
    import soundfile

    size = mp3.seek(0, io.SEEK_END)
    mp3.seek(0)
    try:
        with soundfile.SoundFile(mp3) as sound:
            sound.seek(sound.frames - 1)
            sound.seekable = lambda: False
            sound.read(1)
            stop = mp3.tell()
    except soundfile.LibsndfileError:  # It is known as an MP3 by its suffix alone.
        return False
    stops_early = stop + MP3_PADDING_BYTES < (1 - TOLERATED_SHARE) * size
    return stops_early and _MP3_FRAME_OR_TAG.match(mp3.read(3)) is not None


def _is_chained(ogg: IO[bytes]) -> bool:
    """Whether a stream begins after another has ended. libsndfile reads only the first."""
    ended = False
    while len(header := ogg.read(OGG_PAGE_HEADER_BYTES)) == OGG_PAGE_HEADER_BYTES and header[:4] == b"OggS":
        flags, segments = header[5], header[-1]
        begins, ends = bool(flags & 2), bool(flags & 4)
        if ended and begins:
            return True
        ended = ended or ends
        ogg.seek(sum(ogg.read(segments)), io.SEEK_CUR)
    return False
