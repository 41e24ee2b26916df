"""Prompts and captions to word ids, and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from modalign.errors import ModalignError
from modalign.language.prompts import split_prompt


class Template(NamedTuple):
    """A tokenized prompt: the ids around the prefix, and the text that joins a caption to it."""

    before: list[int]
    after: list[int]
    joiner: str


class CaptionTokenizer:
    """A transformers tokenizer, with the conventions for prompts and captions."""

    def __init__(self, tokenizer: Any, encoder_decoder: bool) -> None:
        if tokenizer.eos_token_id is None:
            raise ModalignError("This language model has no end token, so it could never finish a caption.")
        self.backend = tokenizer
        self.encoder_decoder = encoder_decoder
        self.end: int = tokenizer.eos_token_id
        self.special = set(tokenizer.all_special_ids)

        sample = tokenizer("a", return_special_tokens_mask=True)
        ids, added = sample["input_ids"], sample["special_tokens_mask"]
        self.opening = ids[: added.index(0)]
        self.closing = ids[len(ids) - added[::-1].index(0) :] if encoder_decoder else []
        if not self.opening and not encoder_decoder:
            # Decoders use their first token as a sink for attention; no prefix token should be spent on it.
            self.opening = [self.end if tokenizer.bos_token_id is None else tokenizer.bos_token_id]

    def template(self, modalities: Sequence[str], prompt: str | None) -> Template:
        """Tokenize a prompt. Special tokens in it do count, so that it can follow a chat template."""
        before, after = split_prompt(modalities, prompt)
        # A space belongs to the word after it, so the caption carries it and not the prompt.
        after = after.rstrip(" ")
        continues_line = bool(after) and not after[-1].isspace() and not self.encoder_decoder
        before_ids, after_ids = self.backend([before, after], add_special_tokens=False, verbose=False)[
            "input_ids"
        ]
        if before_ids[: len(self.opening)] != self.opening:
            before_ids = self.opening + before_ids
        return Template(before_ids, after_ids + self.closing, " " if continues_line else "")

    def encode(self, captions: Sequence[str], joiner: str = "") -> list[list[int]]:
        """Tokenize captions as plain text on one line, with no end token."""
        # A SentencePiece vocabulary lists "</s>" as a piece and finds it even in plain text: spell it out.
        control = self.special - {self.backend.unk_token_id}
        return [
            [part for word in ids for part in (self._spell(word) if word in control else [word])]
            for ids in self._plain_ids([joiner + " ".join(caption.split()) for caption in captions])
        ]

    def decode(self, ids: list[int]) -> str:
        """Return the first line of generated text."""
        text = self.backend.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return " ".join(text.strip().partition("\n")[0].split())

    def _plain_ids(self, texts: list[str]) -> list[list[int]]:
        return self.backend(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)[
            "input_ids"
        ]

    def _spell(self, word: int) -> list[int]:
        return self._plain_ids([" ".join(self.backend.convert_ids_to_tokens(word))])[0]
