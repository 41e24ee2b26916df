"""Prompts, captions and conversations to token ids, and back.

An id below zero stands for a token of the prefix. Prompts can then be spliced, padded and packed as
plain lists, and embedded once at the end.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence, Sized
from datetime import date
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import regex
import torch
from torch import Tensor

from modalign.errors import ModalignError
from modalign.hardware import upload

UNSPACED_LETTER = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
WORD = regex.compile(rf"{UNSPACED_LETTER}+|(?:(?!{UNSPACED_LETTER})[\p{{L}}\p{{M}}\p{{N}}])+")

ROLES = ("system", "user", "assistant")
PLAIN_HEADINGS = {"system": "", "user": "Question: ", "assistant": "Answer: "}
# Some chat templates print today's date, under which a stored model's replies would change daily.
TEMPLATE_DATE = date(2025, 1, 1)
# Unicode noncharacters, which pass through a chat template in the place of what is tokenized apart.
ASIDE, REPLY = "\ufdd0", "\ufdd1"


class Turn(NamedTuple):
    """Who speaks, and a text or a list of parts: texts, and media as the index of their row in the prefix."""

    role: str
    content: str | Sequence[str | int]

    @property
    def parts(self) -> Sequence[str | int]:
        return [self.content] if isinstance(self.content, str) else self.content


class Example(NamedTuple):
    """Token ids, and for each whether the loss falls on it."""

    ids: list[int]
    loss_mask: list[bool]

    @classmethod
    def of(cls, prompt: list[int], reply: list[int]) -> Example:
        return cls(prompt + reply, [False] * len(prompt) + [True] * len(reply))

    @property
    def prompt(self) -> list[int]:
        """The ids before the first target."""
        return self.ids[: self.loss_mask.index(True)] if any(self.loss_mask) else self.ids

    @property
    def targets(self) -> list[int]:
        return [id_ for id_, is_target in zip(*self, strict=True) if is_target]


class Template(NamedTuple):
    """A tokenized prompt: the ids around the prefix, and the text that joins a caption to it."""

    before: list[int]
    after: list[int]
    joiner: str


class PromptTokenizer:
    """A transformers tokenizer, with the conventions for prompts, captions and conversations.

    `stops` are the ids that end generation: the end token, the checkpoint's others, and the end of a turn.
    """

    def __init__(
        self,
        tokenizer: Any,
        encoder_decoder: bool,
        chat_template: str | None = None,
        stops: Iterable[int] = (),
    ) -> None:
        if tokenizer.eos_token_id is None:
            raise ModalignError("This language model has no end token, so it could never finish a caption.")
        self.backend = tokenizer
        self.encoder_decoder = encoder_decoder
        self.end: int = tokenizer.eos_token_id
        self.chat_template = chat_template

        sample = tokenizer("a", return_special_tokens_mask=True)
        ids, added = sample["input_ids"], sample["special_tokens_mask"]
        self.opening = ids[: added.index(0)]
        self.closing = ids[len(ids) - added[::-1].index(0) :] if encoder_decoder else []
        if not self.opening and not encoder_decoder:
            # Decoders use their first token as a sink for attention; no prefix token should be spent on it.
            self.opening = [self.end if tokenizer.bos_token_id is None else tokenizer.bos_token_id]

        added_tokens = tokenizer.added_tokens_decoder
        markup = {id_ for id_, token in added_tokens.items() if token.content.strip()}
        markup -= {tokenizer.unk_token_id} - {self.end}
        try:
            before, _, after = self._layout([("user", "a"), ("assistant", REPLY)]).partition(REPLY)
        except ModalignError:  # Captions need no chat template, and a conversation will meet the error.
            before = after = ""
        self.end_of_turn = next((id_ for id_ in self._raw_ids(after) if id_ in markup), self.end)
        self.stops = list(dict.fromkeys([self.end, self.end_of_turn, *stops]))
        self.special = {
            *tokenizer.all_special_ids,
            *(id_ for id_, token in added_tokens.items() if token.special),
            *markup.intersection([*self.stops, *self._raw_ids(before)]),
        }
        self._control = self.special - ({tokenizer.unk_token_id} - {self.end})

    def template(self, modalities: Sequence[str], prompt: str | None) -> Template:
        """Tokenize a prompt. Special tokens in it do count, so that it can follow a chat template."""
        before, after = split_prompt(modalities, prompt)
        # A space belongs to the word after it, so the caption carries it and not the prompt.
        after = after.rstrip(" ")
        continues_line = bool(after) and not after[-1].isspace() and not self.encoder_decoder
        before_ids, after_ids = self._open(self._raw_ids(before)), self._raw_ids(after) + self.closing
        return Template(before_ids, after_ids, " " if continues_line else "")

    def encode(self, captions: Sequence[str], joiner: str = "") -> list[list[int]]:
        """Tokenize captions as plain text on one line, with no end token."""
        return self._text_ids([joiner + " ".join(caption.split()) for caption in captions])

    def decode(self, ids: list[int]) -> str:
        """Return the first line of generated text."""
        return " ".join(self.decode_reply(ids).partition("\n")[0].split())

    def decode_reply(self, ids: list[int]) -> str:
        """Return all of the generated text."""
        words = [id_ for id_ in ids if id_ not in self.stops]
        return self.backend.decode(
            words, skip_special_tokens=True, clean_up_tokenization_spaces=False
        ).strip()

    def render(self, turns: Sequence[Turn], media: Sequence[list[int]]) -> list[Example]:
        """A conversation as ids and a loss mask, for training and for use. `media` has each row's ids.

        Each of the assistant's turns follows exactly the prompt that it would be generated from. That makes
        one example, unless the template rewrites earlier turns or the model is an encoder-decoder: then it
        makes one a turn. If the last turn is not the assistant's, the last example ends ready for a reply.
        """
        _check_turns(turns, len(media))
        asides: list[list[int]] = []
        messages = [(turn.role, self._content(turn, media, asides)) for turn in turns]
        ends = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        examples: list[Example] = []
        for end in ends if len(turns) - 1 in ends else [*ends, len(turns)]:
            opening = self._layout([*messages[:end], ("assistant", REPLY)]).partition(REPLY)[0]
            prompt = self._ids(opening.rstrip(" "), asides)  # As in `template`, the reply carries the space.
            reply = self._reply_ids(opening, prompt, messages[end][1], asides) if end < len(turns) else []
            # A chat template writes its own opening.
            example = Example.of(prompt if self.chat_template else self._open(prompt) + self.closing, reply)
            if examples and not self.encoder_decoder:
                known = len(examples[-1].ids)
                if example.prompt[:known] == examples[-1].ids:
                    example.loss_mask[:known] = examples.pop().loss_mask
            examples.append(example)
        return examples

    def _reply_ids(self, opening: str, prompt: list[int], reply: str, asides: list[list[int]]) -> list[int]:
        if self.encoder_decoder:
            return [*self._ids(reply, asides), self.end]
        # Tokenized in context, a reply has the ids that it has as an earlier turn.
        ids = self._ids(opening + reply, asides)
        if ids[: len(prompt)] != prompt:  # Its first token would swallow the prompt's last.
            ids = prompt + self._ids(opening[len(opening.rstrip(" ")) :] + reply, asides)
        return [*ids[len(prompt) :], self.end_of_turn]

    def _content(self, turn: Turn, media: Sequence[list[int]], asides: list[list[int]]) -> str:
        """A turn's text, with marks for media and for what looks like markup, whose ids go to `asides`."""

        def set_aside(ids: list[int]) -> str:
            asides.append(ids)
            return f"{ASIDE}{len(asides) - 1}{ASIDE}"

        content = ""
        parts: Any
        for is_text, parts in groupby(turn.parts, key=lambda part: isinstance(part, str)):
            if not is_text:
                content += "".join(set_aside(media[row]) for row in parts)
                continue
            text = "".join(parts)
            is_markup = ASIDE in text or REPLY in text or self._control.intersection(self._raw_ids(text))
            content += set_aside(self._text_ids([text])[0]) if is_markup else text
        return content.strip() if turn.role == "assistant" else content

    def _layout(self, messages: Sequence[tuple[str, str]]) -> str:
        """Roles and texts in the chat template, or in a plain one for a base model."""
        if self.chat_template is None:
            end = "" if self.encoder_decoder else self.backend.eos_token
            return "".join(
                PLAIN_HEADINGS[role] + text + (end if role == "assistant" else "") + "\n"
                for role, text in messages
            )
        try:
            laid_out = self.backend.apply_chat_template(
                [{"role": role, "content": text} for role, text in messages],
                chat_template=self.chat_template,
                tokenize=False,
                strftime_now=TEMPLATE_DATE.strftime,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise ModalignError(f"The model's chat template refuses this conversation: {error}") from error
        media = [text for role, text in messages if role != "assistant" and ASIDE in text]
        if not all(text.strip() in laid_out for text in [REPLY, *media]):
            raise ModalignError("The model's chat template leaves out a part of this conversation.")
        return laid_out

    def _ids(self, text: str, asides: list[list[int]]) -> list[int]:
        pieces = enumerate(text.split(ASIDE))
        return [
            id_ for at, piece in pieces for id_ in (asides[int(piece)] if at % 2 else self._raw_ids(piece))
        ]

    def _open(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def _raw_ids(self, text: str) -> list[int]:
        return self.backend(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _text_ids(self, texts: list[str]) -> list[list[int]]:
        """Tokenize text in which nothing counts as a special token."""
        # A SentencePiece vocabulary lists "</s>" as a piece and finds it even in plain text: spell it out.
        return [
            [part for id_ in ids for part in (self._spell(id_) if id_ in self._control else [id_])]
            for ids in self._plain_ids(texts)
        ]

    def _plain_ids(self, texts: list[str]) -> list[list[int]]:
        return self.backend(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)[
            "input_ids"
        ]

    def _spell(self, id_: int) -> list[int]:
        return [
            part for ids in self._plain_ids(list(self.backend.convert_ids_to_tokens(id_))) for part in ids
        ]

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


def split_prompt(modalities: Sequence[str], prompt: str | None) -> tuple[str, str]:
    """Return the text before and after the prefix, which stands at the first placeholder."""
    if not modalities:
        raise ModalignError("A prompt needs at least one input, such as a picture or a sound.")
    expected = [f"<{modality}>" for modality in modalities]
    if prompt is None:
        # Without a separator the last prefix token would also have to say "the caption starts
        # here", which a converter, treating every token alike, cannot teach it.
        return "", "\n"

    # Other angle brackets are left alone: chat templates are full of them.
    placeholder = regex.compile("|".join(map(regex.escape, {*expected, "<image>", "<audio>"})))
    found = placeholder.findall(prompt)
    if sorted(found) != sorted(expected):
        raise ModalignError(
            f"The prompt must hold {' and '.join(expected)} exactly once, to match the inputs, and no "
            f"other placeholder, but it holds {', '.join(found) or 'none'}. "
            f'For example: "{"".join(expected)} A caption:"'
        )
    before, *after = placeholder.split(prompt)
    return before, "".join(after)


def _check_turns(turns: Sequence[Turn], media_count: int) -> None:
    if not turns or turns[0].role == "assistant":
        raise ModalignError("A conversation must begin with a turn of the user or of the system.")
    for turn in turns:
        if turn.role not in ROLES:
            raise ModalignError(f"A turn's role must be one of {', '.join(ROLES)}, not {turn.role!r}.")
        for part in turn.parts:
            if isinstance(part, str):
                continue
            if turn.role == "assistant":
                raise ModalignError("The assistant's turns can hold only text.")
            if part not in range(media_count):
                raise ModalignError(
                    f"A turn holds {part!r}, which is no text and none of {media_count} media."
                )


def prefix_ids(mask: Tensor) -> list[list[int]]:
    """The ids of each row's real tokens in a prefix with mask [B, N]: ~id is a place in [B * N]."""
    return [
        [~(item * len(row) + place) for place, real in enumerate(row) if real]
        for item, row in enumerate(mask.tolist())
    ]


def trie_slots(rows: Iterable[list[int]]) -> list[list[int]]:
    """Each id's slot, counted from 0 in order of first use. Rows that begin alike share those slots."""
    slots: dict[tuple[int, int], int] = {}

    def child(parent: int, id_: int) -> int:
        return slots.setdefault((parent, id_), len(slots))

    return [list(accumulate(row, child, initial=-1))[1:] for row in rows]


def pad(rows: Sequence[list[int]], device: torch.device, *, fill: int = 0, left: bool = False) -> Tensor:
    """Lists of any lengths in, [R, L] out."""
    length = max(map(len, rows))
    gaps = [[fill] * (length - len(row)) for row in rows]
    padded = [gap + row if left else row + gap for row, gap in zip(rows, gaps, strict=True)]
    return upload(torch.tensor(padded, dtype=torch.long), device)


def padding_mask(rows: Sequence[Sized], device: torch.device, *, left: bool = False) -> Tensor:
    """[R, L], 1 where `pad` puts an id and 0 where it fills."""
    return pad([[1] * len(row) for row in rows], device, left=left)
