"""Tokenising, which all text encoders share, and the text encoders trained from random weights."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any, Self

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from torch import Tensor, nn

from modalign.encoders.base import Encoder, register_encoder
from modalign.encoders.layers import EncoderStack, Positions, sinusoidal
from modalign.encoders.tokens import Tokens
from modalign.errors import ModalignError
from modalign.progress import note

SPECIAL_TOKENS = ("[PAD]", "[START]", "[END]")
PAD, START, END = range(len(SPECIAL_TOKENS))


def train_tokenizer(captions: Iterable[str], vocabulary_size: int = 4096) -> Tokenizer:
    """Byte-level BPE, so that text in any script can be written, seen in training or not."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[START] $A [END]", special_tokens=[("[START]", START), ("[END]", END)]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary_size,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(captions, trainer)
    return tokenizer


class TokenizingEncoder(Encoder):
    """Turns text into ids. A text above `max_length` tokens is cut, and keeps its end token."""

    modality = "text"
    max_length: int
    has_end_token = True
    batch_elements = 1024
    chunk_size = 1024

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        """The uncut ids of each text, special tokens included."""
        raise NotImplementedError

    def prepare(self, raw: str) -> Tensor:
        return list(self.prepare_chunks([raw], 1))[0][0]

    def prepare_chunks(self, raws: Sequence[Any], size: int) -> Iterator[list[Tensor]]:
        for raw in raws:
            if not isinstance(raw, str):
                raise ModalignError(f"A text must be a string, not {type(raw).__name__}: {raw!r:.80}")
            try:
                raw.encode()
            except UnicodeEncodeError:
                raise ModalignError(f"The text {raw!r:.80} is not valid Unicode. Give it as UTF-8.") from None
        cuts = 0
        for texts in batched(raws, size, strict=False):
            rows = self.tokenize(list(texts))
            cuts += sum(len(ids) > self.max_length for ids in rows)
            yield [torch.tensor(self._cut(ids)) for ids in rows]
        if cuts:
            note(f"{cuts:,} of {len(raws):,} texts were cut to the encoder's {self.max_length} tokens.")

    def _cut(self, ids: list[int]) -> list[int]:
        return ids[:-1][: self.max_length - 1] + ids[-1:] if self.has_end_token else ids[: self.max_length]


class SubwordEncoder(TokenizingEncoder):
    """Embeds the subwords of our own tokenizer. Without one, it reads bytes."""

    def __init__(self, tokenizer: str | None, width: int, max_length: int) -> None:
        super().__init__()
        self.width = width
        self.max_length = max_length
        self.tokenizer = Tokenizer.from_str(tokenizer) if tokenizer else train_tokenizer([])
        self.tokenizer.encode_special_tokens = True  # "[END]" in a caption is just text.
        self.embedding = nn.Embedding(self.tokenizer.get_vocab_size(), width)

    @classmethod
    def for_training(cls, captions: Sequence[str], **options: Any) -> Self:
        return cls(**{"tokenizer": train_tokenizer(captions).to_str(), **options})

    def settings(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer.to_str()}

    def save_preprocessing(self, folder: Path) -> dict[str, Any]:
        self.tokenizer.save(str(folder / "tokenizer.json"))
        return {"kind": "tokenizer", "max_length": self.max_length, "encode_special_tokens": True}

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]


@register_encoder("scratch-text")
class TextEncoder(SubwordEncoder):
    """A transformer over subwords. `tokenizer` is a tokenizer's JSON; `stack` goes to `EncoderStack`."""

    def __init__(
        self,
        tokenizer: str | None = None,
        width: int = 256,
        max_length: int = 256,
        positions: str = "sinusoidal",
        **stack: Any,
    ) -> None:
        super().__init__(tokenizer, width, max_length)
        self.positions = Positions(positions, sinusoidal(max_length, width))
        self.stack = EncoderStack(width, **stack)

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Ids [B, N] -> Tokens [B, N, D]."""
        return Tokens(self.stack(self.positions(self.embedding(inputs)), mask), mask)


@register_encoder("lstm")
class LstmEncoder(SubwordEncoder):
    """Reads left to right, so each token knows only the words before it."""

    def __init__(
        self, tokenizer: str | None = None, width: int = 256, max_length: int = 256, layers: int = 2
    ) -> None:
        super().__init__(tokenizer, width, max_length)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Ids [B, N] -> Tokens [B, N, D]. Padding comes last, so it changes no real token."""
        return Tokens(self.lstm(self.embedding(inputs))[0], mask)
