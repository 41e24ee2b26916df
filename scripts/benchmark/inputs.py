"""Files and captions to time, made from a data set's own."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from modalign.datasets import Item, load_image


def jpegs(items: Sequence[Item], folder: Path, size: tuple[int, int]) -> list[Path]:
    """The items' pictures at `size`. Enlarged ones get a camera's grain, which is what costs in decoding."""
    files = []
    grain = np.random.default_rng(0).integers(-6, 7, (size[1], size[0], 1), dtype=np.int16)
    for number, item in enumerate(items):
        picture = load_image(item.media["image"])
        pixels = np.asarray(picture.resize(size)) + (grain if size[0] > 2 * picture.width else 0)
        files.append(folder / f"{size[0]}-{number}.jpg")
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(files[-1], quality=90)
    return files


def captions(items: Sequence[Item], count: int, most_joined: int) -> list[str]:
    """Distinct texts, each of 1 to `most_joined` captions."""
    random = np.random.default_rng(0)
    pool = [caption for item in items for caption in item.captions]
    joined = (random.integers(len(pool), size=random.integers(most_joined) + 1) for _ in range(count))
    return list(dict.fromkeys(" ".join(pool[index] for index in picks) for picks in joined))


def clips(folder: Path, count: int, seconds: int) -> list[Path]:
    """Synthetic tones in noise, as 16 kHz WAV."""
    random = np.random.default_rng(0)
    times = np.arange(16_000 * seconds) / 16_000
    files = [folder / f"{seconds}-{number}.wav" for number in range(count)]
    for file in files:
        tone = np.sin(2 * np.pi * random.uniform(100, 2000) * times * (1 + times / 9))
        soundfile.write(file, 0.3 * tone + 0.03 * random.standard_normal(len(times)), 16_000)
    return files
