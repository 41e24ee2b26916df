"""Whether a pretrained text encoder can read some texts, judged from its tokenizer.

A tokenizer that never saw a script turns it into its unknown token, or spells it out letter by letter
or byte by byte. Languages in Latin letters can always be read, though some encoders cut them up more.
"""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import groupby
from typing import Any

import regex

from modalign.encoders.base import ENCODERS, Encoder
from modalign.encoders.hub import Checkpoint
from modalign.errors import ModalignError
from modalign.progress import note

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MAX_TEXTS = 2_000  # More are sampled evenly.
MAX_UNREAD_SHARE = 0.1  # Of the texts.
MAX_UNKNOWN_SHARE = 0.1  # Of one script's tokens.
MAX_TOKENS_PER_LETTER = 0.7
MIN_PIECES = 50  # A vocabulary with this many pieces of three characters or more has learned their script.
MIN_SCRIPTS = 5  # One that has learned this many is multilingual.
MAX_SPLIT_SHARE = 0.25  # Of the words. Above it, a preset looks at its other encoders.
MIN_SAVING = 0.15  # The share of tokens that another encoder must save to be chosen for that alone.

CJK = "Chinese or Japanese"
SCRIPT_NAMES = {"CJK": CJK, "HIRAGANA": CJK, "KATAKANA": CJK, "IDEOGRAPHIC": CJK, "HANGUL": "Korean"}
# These scripts put no space between words.
LETTERS_PER_WORD = {CJK: 4, "Thai": 6, "Lao": 6, "Khmer": 6, "Myanmar": 6}
MAX_WORDS_IN_A_NAME = 3  # In such a script, a run this short among readable words is one foreign word.
WORD = regex.compile(r"\p{L}[\p{L}\p{M}]*")


def can_read(encoder: Encoder, texts: str | Sequence[str]) -> bool:
    """Whether `encoder` can read `texts`. Ours and users' own always can; one foreign word never counts."""
    return _objection(_tokenizer_of(encoder), _sample(texts)) is None


def check_readable(encoder: Any, texts: str | Sequence[str], what: str = "the texts") -> None:
    """Raise a ModalignError that names the cause, unless `can_read`. `what` is, say, "the captions"."""
    tokenizer, sample = _tokenizer_of(encoder), _sample(texts)
    if objection := _objection(tokenizer, sample):
        raise ModalignError(
            f"{encoder.checkpoint.name} cannot read {what}: {objection}. Use a language that it knows, or "
            f"a model with a multilingual text encoder, such as {MULTILINGUAL}."
        )
    if tokenizer and len(sample) == 1 and _unread_texts(tokenizer, sample)[0]:
        note(f"{encoder.checkpoint.name} cannot read the word {sample[0]!r:.80}, so expect poor results.")


def choose_text_encoder(candidates: Sequence[str], captions: Sequence[str]) -> str:
    """The first of `candidates` that can read `captions`, or a later one that cuts them up far less.

    Only tokenizers are downloaded, and a later candidate's only if needed. A note tells of a change.
    """
    sample, best, fewest = _sample(captions), None, math.inf
    words = Counter(word for text in sample for script, word in _words(text))
    reason = None
    for name in candidates:
        if name == "scratch" or name in ENCODERS:  # It learns any language, but knows none yet.
            best = best or name
            break
        tokenizer = Checkpoint(name, weights=False).tokenizer()
        if objection := _objection(tokenizer, sample):
            reason = reason or f"cannot read the captions: {objection}"
            continue
        lengths = {word: len(ids) for word, ids in _tokenize(tokenizer, list(words)).items()}
        tokens = sum(count * lengths[word] for word, count in words.items())
        if tokens < (1 - MIN_SAVING) * fewest:
            best, fewest = name, tokens
        if (
            sum(count for word, count in words.items() if lengths[word] > 1)
            <= MAX_SPLIT_SHARE * words.total()
        ):
            break
    if best is None:
        raise ModalignError(f"{candidates[0]} {reason}. Name a text encoder that can, or scratch.")
    if best != candidates[0]:
        reason = reason or "cuts the captions' words into far more pieces"
        note(f"Using the text encoder {best}, because {candidates[0]} {reason}.")
    return best


def _tokenizer_of(encoder: Any) -> Any:
    return encoder.tokenizer if isinstance(getattr(encoder, "checkpoint", None), Checkpoint) else None


def _sample(texts: str | Sequence[str]) -> list[str]:
    # Sorted, or a stride could meet only one language of captions that take turns.
    distinct = [texts] if isinstance(texts, str) else sorted(set(texts))
    return distinct[:: max(math.ceil(len(distinct) / MAX_TEXTS), 1)]


def _objection(tokenizer: Any, texts: list[str]) -> str | None:
    """Why the tokenizer cannot read the texts, if it cannot."""
    if tokenizer is None:
        return None
    unread, faults = _unread_texts(tokenizer, texts)
    lone_word = list(unread.values()) == [1]
    if lone_word or len(unread) <= MAX_UNREAD_SHARE * len(texts):
        return None
    example = next(iter(unread))
    script = Counter(script for script, _ in _words(example) if script in faults).most_common(1)[0][0]
    return f"its tokenizer {faults[script]}, as in {example[:40]!r}"


def _unread_texts(tokenizer: Any, texts: list[str]) -> tuple[dict[str, int], dict[str, str]]:
    """The number of unread words in each text that has mostly such; and each unread script's fault."""
    words = {text: _words(text) for text in texts if not text.isascii()}
    by_script = defaultdict(list)
    for script, word in (pair for pairs in words.values() for pair in pairs):
        by_script[script].append(word)
    by_script.pop("Latin", None)
    faults = {script: fault for script, its in by_script.items() if (fault := _fault(tokenizer, script, its))}
    unread = {}
    for text, pairs in words.items():
        lost = [_count_words(*pair) for pair in pairs if pair[0] in faults]
        kept = sum(_count_words(*pair) for pair in pairs if pair[0] not in faults)
        is_name = kept and len(lost) == 1 and lost[0] <= MAX_WORDS_IN_A_NAME
        if sum(lost) > kept and not is_name:
            unread[text] = sum(lost)
    return unread, faults


def _fault(tokenizer: Any, script: str, words: list[str]) -> str | None:
    ids_of = _tokenize(tokenizer, list(set(words)))
    ids = [one for word in words for one in ids_of[word]]
    lost = ids.count(tokenizer.unk_token_id) + sum(not ids_of[word] for word in words)
    if lost > MAX_UNKNOWN_SHARE * len(ids):
        return f"does not know {script} characters"
    spelled_out = len(ids) > MAX_TOKENS_PER_LETTER * sum(map(_count_letters, words))
    if spelled_out and not _is_used_to_spelling(tokenizer, script):
        return f"breaks {script} words into single letters or bytes"
    return None


def _is_used_to_spelling(tokenizer: Any, script: str) -> bool:
    """A byte-level model spells out everything, and a multilingual one its short words and rare scripts."""
    if len(_tokenize(tokenizer, ["the"])["the"]) > 1:
        return True
    learned = {name for name, count in _pieces(tokenizer).items() if count >= MIN_PIECES}
    return script in learned or len(learned) >= MIN_SCRIPTS


def _tokenize(tokenizer: Any, words: list[str]) -> dict[str, list[int]]:
    """Each word's ids, as it has them after a space."""
    if not words:
        return {}
    rows = tokenizer([f" {word}" for word in words], add_special_tokens=False, verbose=False)["input_ids"]
    return dict(zip(words, rows, strict=True))


@lru_cache(maxsize=4)
def _pieces(tokenizer: Any) -> Counter[str]:
    """How many of the vocabulary's pieces hold three characters or more of each script."""
    join = tokenizer.convert_tokens_to_string
    pieces = (join([token]) for token in tokenizer.get_vocab() if not token.lstrip("▁Ġ").isascii())
    return Counter(
        script
        for piece in pieces
        for script, word in _words(piece)
        if max(len(word), _count_letters(word)) >= 3
    )


def _words(text: str) -> list[tuple[str, str]]:
    """Each run of letters in one script, with that script. Digits, signs and emoji are no words."""
    runs = WORD.findall(unicodedata.normalize("NFKC", text))
    if text.isascii():
        return [("Latin", run) for run in runs]
    return [pair for run in runs for pair in _split_by_script(run)]


def _split_by_script(run: str) -> list[tuple[str, str]]:
    letters = regex.findall(r"\P{M}\p{M}*", run)
    return [
        (script, "".join(part)) for script, part in groupby(letters, lambda letter: _script_of(letter[0]))
    ]


@cache
def _script_of(character: str) -> str:
    first = unicodedata.name(character, "CJK").replace("-", " ").split()[0]
    return "Latin" if first == "MODIFIER" else SCRIPT_NAMES.get(first, first.title())


def _count_letters(word: str) -> int:
    """A Korean syllable has two or three. A Chinese character says as much as two."""
    letters = [one for one in unicodedata.normalize("NFD", word) if unicodedata.category(one) != "Mn"]
    return len(letters) + len(regex.findall(r"\p{Han}", word))


def _count_words(script: str, run: str) -> int:
    return math.ceil(_count_letters(run) / LETTERS_PER_WORD[script]) if script in LETTERS_PER_WORD else 1
