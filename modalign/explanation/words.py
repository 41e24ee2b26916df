"""The words of a sentence, and which of an encoder's tokens spell each."""

from dataclasses import dataclass
from os.path import commonprefix

import regex

from modalign.encoders.text import TokenizingEncoder
from modalign.errors import ModalignError

DEFAULT_TEXT = "She sat on the bank of the river."
DEFAULT_OTHER_TEXT = "She paid her money into the bank."
DEFAULT_WORD = "bank"
WORD = regex.compile(r"(?w)\b\w.*?\b")  # Unicode's word boundaries, which need no spaces.


@dataclass(frozen=True)
class SentencePair:
    text: str
    other_text: str
    word: str


def choose_sentences(text: str | None, other_text: str | None, word: str | None) -> SentencePair:
    """Fill in what was not given: the longest shared word and, as the second sentence, that word alone."""
    for name, given in (("text", text), ("other text", other_text), ("word", word)):
        if given is not None and not (isinstance(given, str) and WORD.search(given)):
            raise ModalignError(f"The {name} must be a string with a word in it, not {given!r:.80}.")
    if text is None and other_text is None:
        text, other_text, word = DEFAULT_TEXT, DEFAULT_OTHER_TEXT, word or DEFAULT_WORD
    sentences = [sentence for sentence in (text, other_text) if sentence]
    shared = [one for one in WORD.findall(sentences[0]) if find_word(one, sentences[-1])]
    word = word.strip() if word else max(shared, key=len, default=None)
    if word is None:
        raise ModalignError(f"{text!r} and {other_text!r} share no word. Give two sentences that do.")
    for sentence in sentences:
        if not find_word(word, sentence):
            raise ModalignError(
                f"The word {word!r} is not in {sentence!r}. It must be in both --text and --other-text."
            )
    first, second, *_ = [*sentences, word]
    return SentencePair(first, second, word)


def find_word(word: str, sentence: str) -> regex.Match | None:
    return regex.search(rf"(?wi)\b{regex.escape(word)}\b", sentence)


def places_of(encoder: TokenizingEncoder, word: regex.Match) -> range:
    """The places of a word's tokens among its sentence's ids. Empty if the encoder cuts it off.

    Not every tokenizer gives offsets, so this counts the tokens of the text up to each end of the word.
    """
    text = word.string
    # One more word keeps the end token of a beginning from matching the end token of the whole.
    whole, before, through = encoder.tokenize(
        [f"{text} a", text[: word.start()].rstrip(), text[: word.end()]]
    )
    start, stop = (len(commonprefix([whole, ids])) for ids in (before, through))
    return range(start, min(max(stop, start + 1), encoder.max_length - 1))
