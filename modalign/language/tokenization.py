"""Prompts and captions to word ids, and back."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import regex

from modalign.errors import ModalignError
from modalign.language.prompts import split_prompt

UNSPACED_LETTER = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
WORD = regex.compile(rf"{UNSPACED_LETTER}+|(?:(?!{UNSPACED_LETTER})[\p{{L}}\p{{M}}\p{{N}}])+")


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

    def content_words(
        self, captions_by_item: Sequence[Sequence[str]], min_items: int
    ) -> tuple[list[int], list[list[int]]]:
        """The first subwords of words that tell items apart, and each item's places in that list.

        In scripts without spaces every subword counts. Small data lowers `min_items` to one item in 20.
        """
        words_by_item = [[word[0] for word in WORD.finditer(" ".join(texts))] for texts in captions_by_item]
        subwords = self._word_subwords(Counter(word for words in words_by_item for word in words))
        ids_by_item = [
            [id_ for word in words for id_ in subwords[word.casefold()]] for words in words_by_item
        ]
        item_counts = Counter(id_ for ids in ids_by_item for id_ in dict.fromkeys(ids))
        if not item_counts:
            raise ModalignError("The captions hold no words that the language model can read.")
        items = len(ids_by_item)
        min_items = min(min_items, math.ceil(items / 20))
        ranked = [(id_, count) for id_, count in item_counts.most_common() if count >= min_items]
        # Function words head the ranking and come with many items. A small vocabulary has no such head:
        # there "red" may come with half of the items, and only a word that nearly all have says nothing.
        content = [
            id_
            for rank, (id_, count) in enumerate(ranked)
            if count <= (0.4 if rank < len(ranked) // 50 else 0.9) * items
        ]
        places = {id_: place for place, id_ in enumerate(sorted(content or item_counts))}
        return list(places), [[places[id_] for id_ in ids if id_ in places] for ids in ids_by_item]

    def _word_subwords(self, word_counts: Counter[str]) -> dict[str, list[int]]:
        """The subwords that stand for each case-folded word, in its commonest spelling."""
        spellings = {word.casefold(): word for word, _ in reversed(word_counts.most_common())}
        subwords = {}
        for key, word in spellings.items():
            unspaced = regex.match(UNSPACED_LETTER, word)
            ids = self._plain_ids([word if unspaced else " " + word])[0]
            readable = [id_ for id_ in ids if self.decode([id_])]  # Neither a bare space nor "unknown".
            subwords[key] = readable if unspaced else readable[:1]
        return subwords

    def _plain_ids(self, texts: list[str]) -> list[list[int]]:
        return self.backend(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)[
            "input_ids"
        ]

    def _spell(self, word: int) -> list[int]:
        return self._plain_ids([" ".join(self.backend.convert_ids_to_tokens(word))])[0]
