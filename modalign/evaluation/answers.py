"""The accuracy of short answers, and the word error rate of transcripts, both in percent."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import regex

from modalign.errors import ModalignError
from modalign.evaluation.statistics import Statistic, ratio_statistic
from modalign.evaluation.words import caption_words

ARTICLES = {"a", "an", "the"}
NUMBER_WORDS = "zero one two three four five six seven eight nine ten".split()  # noqa: SIM905
DIGITS = {word: str(number) for number, word in enumerate(NUMBER_WORDS)} | {"none": "0"}
# A number keeps its sign, point and colon, so that 1.5 is not 15. Anything else is letters and digits.
ANSWER_WORD = regex.compile(r"(?<!\w)-?\d+(?:[.:]\d+)*(?!\p{L})|[\p{L}\p{M}\p{N}\p{So}]+")


def normalise_answer(text: str) -> str:
    """As in the VQA benchmark: lower case, no punctuation or articles, and small numbers as digits."""
    text = regex.sub(r"['’]|(?<=\d),(?=\d{3}\b)", "", unicodedata.normalize("NFKC", text).casefold())
    words = [DIGITS.get(word, word) for word in ANSWER_WORD.findall(text)]
    # "A" may be the whole answer, as in multiple choice, and so may a sign such as "+".
    return " ".join([word for word in words if word not in ARTICLES] or words) or text.strip()


def answer_accuracy(
    replies: Sequence[Sequence[str]], answers: Sequence[Sequence[Sequence[str]]]
) -> Statistic:
    """`replies[item][question]` is right if it equals any of `answers[item][question]`, whole.

    Intervals resample the items, since questions about one picture are not independent.
    """
    right = [
        sum(
            normalise_answer(reply) in map(normalise_answer, forms)
            for reply, forms in zip(*item, strict=True)
        )
        for item in zip(replies, answers, strict=True)
    ]
    return replace(ratio_statistic([100 * count for count in right], list(map(len, replies))), ceiling=100.0)


def word_error_rate(transcripts: Sequence[str], references: Sequence[Sequence[str]]) -> Statistic:
    """Substitutions, deletions and insertions over reference words, against each item's nearest reference.

    Words are those of the caption scores, so case and punctuation do not count.
    """
    import jiwer

    if isinstance(transcripts, str) or any(isinstance(each, str) or not each for each in references):
        raise ModalignError("Give a list of transcripts and, for each of them, a list of references.")

    def errors_and_words(transcript: str, reference: str) -> tuple[int, int]:
        said, heard = caption_words(reference), caption_words(transcript)
        if not said:
            return len(heard), 0
        found = jiwer.process_words(" ".join(said), " ".join(heard))
        return found.substitutions + found.deletions + found.insertions, len(said)

    counts = [
        min(errors_and_words(transcript, reference) for reference in choices)
        for transcript, choices in zip(transcripts, references, strict=True)
    ]
    return ratio_statistic([100 * errors for errors, _ in counts], [words for _, words in counts])
