import io
import struct

import numpy as np
import pytest
import soundfile
import torch

from modalign.datasets import limits, load_audio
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
    monkeypatch.setattr("modalign.datasets.audio.BLOCK_SAMPLES", 1_000)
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


def test_a_clip_that_the_decoder_would_stop_early_is_refused(tmp_path):
    mp3, chained_ogg = sound(NOISE, format="MP3"), sound(format="OGG") + sound(format="OGG")
    for data in (without_length_tag(mp3), mp3 + mp3, mp3 + ID3_TAG + mp3, chained_ogg):
        with pytest.raises(ModalignError, match="only its first.*ffmpeg -i"):
            load_audio(write(tmp_path / "clip", data))
