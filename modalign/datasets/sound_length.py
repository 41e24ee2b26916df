"""Whether a sound file gave all of its samples. libsndfile stops early without an error."""

import io
import re
from pathlib import Path
from typing import IO, Any

TOLERATED_SHARE = 0.01  # Many writers miscount by a header or a frame.
PLACEHOLDER_BYTES = 0x7F00_0000  # Programs that write to a pipe claim this size or more.
MP3_PADDING_BYTES = 3_000  # The last two frames may hold only padding, and stay unread.
OGG_PAGE_HEADER_BYTES = 27

# libsndfile mends a header's size on opening, and says so only in its log.
_MENDED_SIZE = re.compile(r"^ *(?:data|SSND|riff|Riff size|Data Size) +: (\d+) \(should be (\d+)\)", re.M)
_MP3_FRAME_OR_TAG = re.compile(rb"\xff[\xe0-\xff]|ID3")


def check_whole(content: Path | bytes, sound: Any, frames_read: int) -> None:
    """Raise a ValueError unless the open `sound`, now read to its end, gave its whole clip."""
    is_cut = has_more = False
    if sound.format == "MP3":
        with _opened(content) as file:
            is_cut = _falls_short(frames_read, sound.frames) and _states_length(file)
            has_more = frames_read == sound.frames and _goes_on(file)
    elif sound.format != "OGG":
        sizes = [(int(claimed), int(real)) for claimed, real in _MENDED_SIZE.findall(sound.extra_info)]
        is_cut = any(claimed < PLACEHOLDER_BYTES and _falls_short(real, claimed) for claimed, real in sizes)
    elif "Junk after the last page" in sound.extra_info:
        # Either sign alone is harmless: taggers append bytes, and live recorders omit the end mark.
        is_cut = "lacks an end-of-stream" in sound.extra_info
        with _opened(content) as file:
            has_more = _is_chained(file)

    read = f"{frames_read / sound.samplerate:.1f} s"
    if has_more:
        raise ValueError(
            f"only its first {read} can be decoded: it lacks a length tag, or is several files joined. "
            "Convert it with: ffmpeg -i INPUT OUTPUT.flac"
        )
    if is_cut:
        raise ValueError(
            f"it is truncated after {read}. Copy it again, or keep what is there with: "
            "ffmpeg -i INPUT OUTPUT.flac"
        )


def _opened(content: Path | bytes) -> IO[bytes]:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def _falls_short(real: int, claimed: int) -> bool:
    return real < (1 - TOLERATED_SHARE) * claimed


def _states_length(mp3: IO[bytes]) -> bool:
    """Without a Xing or Info tag in its first frame, an MP3's length is only an estimate."""
    header = mp3.read(10)
    id3_bytes = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(header[6:])))
    mp3.seek(id3_bytes if header.startswith(b"ID3") else 0)
    return re.search(b"Xing|Info", mp3.read(44)) is not None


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
    return _falls_short(stop + MP3_PADDING_BYTES, size) and _MP3_FRAME_OR_TAG.match(mp3.read(3)) is not None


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
