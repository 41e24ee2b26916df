"""What the jobs are given: files and captions made from a data set's own, and models."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import transformers
from PIL import Image

from modalign.datasets import Item, Pairs, load_image
from modalign.encoders.text import train_tokenizer
from modalign.hardware import compute_dtype
from modalign.settings import Settings


@dataclass(frozen=True)
class Setup:
    """`folder` is the job's own, and empty."""

    pairs: Pairs
    folder: Path
    device: torch.device
    image_encoder: str = Settings.image_encoder
    text_encoder: str = Settings.text_encoder
    language_model: str = Settings.language_model

    @property
    def scale(self) -> int:
        """A GPU gets so many times the inputs, in batches so many times as large."""
        return 1 if self.device.type == "cpu" else 32

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype("auto", self.device)


def random_models(pairs: Pairs, folder: Path) -> dict[str, str]:
    """Folders of random weights shaped as DINOv2-small, MiniLM and SmolLM2-135M, by `Setup`'s fields."""
    vision = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518, patch_size=14)
    processor = transformers.BitImageProcessor(size={"shortest_edge": 256})
    tokenizer = tokenizer_for(caption for item in pairs.items for caption in item.captions)
    text = transformers.BertConfig(
        hidden_size=384, intermediate_size=1536, num_hidden_layers=6, num_attention_heads=12
    )
    language = transformers.LlamaConfig(
        vocab_size=49_152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    parts = {
        "image_encoder": (transformers.Dinov2Model(vision), processor),
        "text_encoder": (transformers.BertModel(text), tokenizer),
        "language_model": (transformers.LlamaForCausalLM(language), tokenizer),
    }
    for name, (model, preprocessor) in parts.items():
        model.save_pretrained(folder / name)
        preprocessor.save_pretrained(folder / name)
    return {name: str(folder / name) for name in parts}


def tokenizer_for(texts: Iterable[str]) -> Any:
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=train_tokenizer(texts), bos_token="[START]", eos_token="[END]", pad_token="[PAD]"
    )


def pictures_only(pairs: Pairs) -> Pairs:
    return replace(pairs, items=[replace(item, media={"image": item.media["image"]}) for item in pairs.items])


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
