import io
import struct

import av
import numpy as np
import pytest
import soundfile
import torch

from modalign.datasets import limits, load_audio
from modalign.datasets.audio import Segment, mono_blocks
from modalign.errors import ModalignError
from tests.datasets.sample_files import sound, tone, write


def pitch(samples, rate=16_000):
    return np.abs(np.fft.rfft(samples.numpy())).argmax() * rate / len(samples)


@pytest.mark.parametrize(
    ("format", "rate", "channels"),
    [("WAV", 8_000, 1), ("WAV", 44_101, 6), ("FLAC", 96_000, 2), ("MP3", 44_100, 2), ("OGG", 22_050, 2)],
)
def test_pitch_and_length_are_kept(tmp_path, format, rate, channels):
    data = sound(np.tile(tone(440, rate, 1)[:, None], channels), rate, format)
    samples = load_audio(write(tmp_path / "clip", data))
    assert samples.dtype == torch.float32 and samples.shape == (16_000,)
    assert pitch(samples) == 440 and samples.std().item() == pytest.approx(0.354, abs=0.02)
    assert torch.equal(load_audio(data), samples)


def test_reading_in_blocks_equals_reading_at_once(monkeypatch):
    monkeypatch.setattr("modalign.datasets.sound_files.BLOCK_SAMPLES", 1_000)
    data = sound(tone(seconds=1), format="MP3")
    assert np.allclose(load_audio(data), soundfile.read(io.BytesIO(data), dtype="float32")[0], atol=1e-6)


def test_samples_in_memory():
    samples = tone()
    stereo = np.stack([2 * samples, 0 * samples])
    for source in (
        samples,
        samples.tolist(),
        torch.from_numpy(samples).double(),
        (stereo, 16_000),
        (stereo.T, 16_000),
        (16_000, (samples * 2**15).astype("int16")),
        (samples * 128 + 128).round().astype("uint8"),
        {"array": samples, "sampling_rate": 16_000, "path": None},
    ):
        loaded = load_audio(source)
        assert loaded.dtype == torch.float32 and np.allclose(loaded, samples, atol=0.005)


def test_integer_samples_and_odd_rates_get_the_right_reading():
    whole = (tone() * 2**15).astype("int16")
    for source in (
        (whole.tolist(), 16_000),
        (whole.astype("int32") << 16, np.array(16_000)),
        [whole.astype("int64") << 16, torch.tensor(16_000)],
        ((whole.astype("int32") + 2**15).astype("uint16"), 16_000.0),
    ):
        assert np.allclose(load_audio(source), tone(), atol=1e-4)
    assert np.allclose(load_audio(3 * tone()), 3 * tone())
    assert not load_audio(np.zeros(9, "int32")).any()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((8_000 * tone(), 16_000), "floats in -1..1"),
        (128 + 100 * tone(), "floats in -1..1"),
        ((tone() * 2**15).astype("int32"), "scale unknown"),
        ((tone() * 2**23).astype("int64"), "scale unknown"),
        ((tone() * 100 + 128).astype(int).tolist(), "scale unknown"),
        ((tone() * 2_000 + 2_048).astype("uint16"), "scale unknown"),
        ((tone(), 44.1), "no sample rate"),
        ((tone(), 3), "no sample rate"),
        (([tone(), tone()], 16_000), "several clips"),
        ((np.tile(tone(), (12, 1)), 16_000), "several clips"),
        (("a.wav", 16_000), "give a path"),
    ],
)
def test_ambiguous_samples_are_an_error(source, message):
    with pytest.raises(ModalignError, match=message):
        load_audio(source)


def test_one_sample_is_a_clip():
    assert load_audio((np.ones(1), 44_100)).shape == (1,)


def test_headers_that_claim_too_much_give_a_bounded_read():
    wav = bytearray(sound())
    struct.pack_into("<I", wav, wav.index(b"data") + 4, 0xFFFF_FFF0)
    flac = bytearray(sound(format="FLAC"))
    flac[21:26] = bytes([flac[21] | 0x0F, 255, 255, 255, 255])
    assert len(load_audio(wav)) == len(load_audio(flac)) == len(tone())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (sound(np.zeros(0)), "it is empty"),
        (sound(np.array([0, np.nan]), subtype="FLOAT"), "NaN"),
        (sound(format="FLAC")[:-500], "cannot be read"),
        (sound(np.zeros(limits.MAX_CLIP_SECONDS * 10 + 1), 10), "longer than the limit of 60 minutes"),
        (sound(rate=limits.MAX_SAMPLE_RATE + 1), "sample rate"),
        (b"\0\0\0\x20ftypM4A " + bytes(100), "ffmpeg -i"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_file_and_the_cause(tmp_path, content, message):
    with pytest.raises(ModalignError, match=f"clip.m4a.*{message}|clip.m4a {message}"):
        load_audio(write(tmp_path / "clip.m4a", content))


NOISE = np.random.default_rng(0).normal(0, 0.1, 64_000)
ID3_TAG = b"ID3\3\0\0\0\0\1\0" + bytes(128)


def without_length_tag(mp3):
    return mp3.replace(b"Xing", bytes(4), 1).replace(b"Info", bytes(4), 1)


@pytest.mark.parametrize("format", ["WAV", "RF64", "W64", "AIFF", "AU", "MP3", "OGG"])
def test_a_clip_shorter_than_its_header_says_gives_the_samples_it_has(tmp_path, format):
    data = (ID3_TAG if format == "MP3" else b"") + sound(NOISE, format=format)
    assert len(NOISE) == len(load_audio(data)) <= len(load_audio(data + b"TAG" + bytes(125)))
    cut = load_audio(write(tmp_path / "cut", data[: len(data) * 3 // 4]))
    assert len(NOISE) / 3 < len(cut) < len(NOISE)
    assert cut[:8_000].equal(load_audio(data)[:8_000])


def test_harmless_flaws_in_the_length_are_accepted():
    ogg = sound(NOISE, format="OGG")
    constant_rate = sound(NOISE, format="MP3", bitrate_mode="CONSTANT", compression_level=0.5)
    for data in (sound(NOISE)[:-44], ogg[: ogg.rindex(b"OggS")], without_length_tag(constant_rate)):
        assert len(load_audio(data)) > 0.8 * len(NOISE)


def by_ffmpeg(samples, rate=16_000, format="ipod", codec="aac", layout="mono"):
    buffer = io.BytesIO()
    with av.open(buffer, "w", format) as container:
        track = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.atleast_2d(samples).astype("float32"), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(track.encode(frame) + track.encode(None))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("format", "codec", "rate"),
    [("ipod", "aac", 44_100), ("ipod", "alac", 8_000), ("adts", "aac", 48_000), ("webm", "libopus", 48_000)],
)
def test_what_phones_record(tmp_path, format, codec, rate):
    data = by_ffmpeg(np.stack([tone(440, rate, 2), np.zeros(2 * rate)]), rate, format, codec, "stereo")
    samples = load_audio(write(tmp_path / "memo.m4a", data))
    assert len(samples) == pytest.approx(32_000, abs=800) and pitch(samples) == pytest.approx(440, abs=1)
    assert samples.std().item() == pytest.approx(0.177, abs=0.02)
    assert torch.equal(load_audio(data), samples)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "other.wav", sound())
    with pytest.raises(ModalignError, match="list.m4a cannot be read"):
        load_audio(write(tmp_path / "list.m4a", "ffconcat version 1.0\nfile other.wav\n"))


MP3, OGG = sound(NOISE, format="MP3"), sound(NOISE, format="OGG")


@pytest.mark.parametrize(
    ("data", "seconds"),
    [
        (without_length_tag(MP3), 4),
        (MP3 + MP3, 8),
        (MP3 + ID3_TAG + MP3, 8),
        (MP3 + sound(np.tile(NOISE[:, None], 2), 22_050, "MP3"), 6.9),
        (OGG + sound(format="OGG"), 4.25),
        (OGG + OGG, 8),
    ],
    ids=["untagged", "joined", "joined with a tag", "joined across rates", "chained", "repeated"],
)
def test_files_with_no_length_or_several_parts_are_read_whole(tmp_path, data, seconds):
    samples = load_audio(write(tmp_path / "clip", data))
    assert seconds - 0.05 <= len(samples) / 16_000 <= seconds + 0.3


def test_a_wav_whose_header_says_it_is_empty_gives_its_samples():
    wav = bytearray(sound())
    struct.pack_into("<I", wav, wav.index(b"data") + 4, 0)
    assert load_audio(wav).equal(load_audio(sound()))


@pytest.mark.parametrize("format", ["FLAC", "MP3", "OGG"])
def test_a_trailing_tag_changes_no_sample(format):
    data = sound(NOISE, format=format)
    latin_1 = b"TAG" + "Café".encode("latin-1").ljust(125, b"\0")
    for tag in (b"TAG" + bytes(125), latin_1, b"APETAGEX" + np.random.default_rng(0).bytes(20_000)):
        assert load_audio(data + tag).equal(load_audio(data))


@pytest.mark.parametrize("format", ["MP3", "OGG"])
def test_ffmpeg_takes_over_where_libsndfile_gives_up(monkeypatch, format):
    data, read, calls = sound(tone(seconds=3), format=format), soundfile.SoundFile.read, []
    expected = load_audio(data)

    def read_once(*arguments, **options):
        calls.append(None)
        if len(calls) > 1:
            raise soundfile.LibsndfileError(3)
        return read(*arguments, **options)

    monkeypatch.setattr("modalign.datasets.sound_files.BLOCK_SAMPLES", 20_000)
    monkeypatch.setattr(soundfile.SoundFile, "read", read_once)
    torch.testing.assert_close(load_audio(data)[: len(expected)], expected, atol=1e-3, rtol=0)
    assert len(calls) == 2


RISING = np.sin(np.linspace(30, 250, 96_000) ** 2 / 2) / 2  # No two stretches are alike.
RECORDINGS = {
    **{format: sound(RISING, format=format) for format in ("WAV", "FLAC", "MP3", "OGG")},
    "GSM": sound(RISING, subtype="GSM610"),
    "M4A": by_ffmpeg(RISING),
    "untagged": without_length_tag(sound(np.append(NOISE[:8_000], RISING[8_000:]), format="MP3")),
    "chained": OGG + sound(RISING[:32_000], format="OGG"),
}


@pytest.mark.parametrize("kind", [*RECORDINGS, "memory"])
@pytest.mark.parametrize(("start", "end"), [(0, 1), (0.25, 0.5), (3.3, 4.55), (5, None), (5.5, 6.3)])
def test_a_segment_is_that_stretch_of_the_whole(tmp_path, kind, start, end):
    recording = write(tmp_path / "talk", RECORDINGS[kind]) if kind in RECORDINGS else (RISING, 16_000)
    expected = load_audio(recording)[round(start * 16_000) : end and round(end * 16_000)]
    segment = Segment(recording, start, end)
    torch.testing.assert_close(load_audio(segment), expected, atol=0.02, rtol=0)
    assert sum(len(block) for block, _ in mono_blocks(segment.open())) == len(expected)


@pytest.mark.parametrize("kind", RECORDINGS)
def test_a_file_that_is_already_cut_is_taken_whole(kind):
    for start, end in ((30, 36), (2, 8.3)):
        assert load_audio(Segment(RECORDINGS[kind], start, end)).equal(load_audio(RECORDINGS[kind]))


@pytest.mark.parametrize(("start", "end"), [(7, 8), (7, None), (5, 8), (-1, 2), (2, 2), (float("nan"), 1)])
def test_a_segment_outside_its_recording_is_named(tmp_path, start, end):
    with pytest.raises(ModalignError, match="talk.wav from .*(outside the recording|is no segment)"):
        load_audio(Segment(write(tmp_path / "talk.wav", RECORDINGS["WAV"]), start, end))


def test_the_length_limit_and_the_digest_are_the_segments_own():
    recording = sound(np.zeros(limits.MAX_CLIP_SECONDS * 20), 10)
    segments = [Segment(recording, *times) for times in ((5_000, 5_002), (5_000.0, 5_002.0), (0, 2))]
    assert len(load_audio(segments[0], 10)) == 20
    assert segments[0].digest == segments[1].digest != segments[2].digest != segments[2].recording.digest
