"""Captions as words: the Penn Treebank's habits for English, and sensible ones for any script."""

import unicodedata

import regex

_LETTER = r"[[\p{L}\p{N}\p{M}_\u200c\u200d]--UNSPACED]"
# These scripts put no spaces between words, so each character counts as one.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_CLITIC = r"(?:n't|'(?:s|m|d|re|ve|ll))\b"
_WORD = regex.compile(
    rf"""
    {_CLITIC}
    | (?:[a-z]\.){{2,}} | (?:mrs?|ms|dr|st|jr|etc|vs)\.             # u.s., st.
    | \d+(?:[.,:]\d+)+(?:-{_LETTER}+)*                              # 3.5, 1,000, 10:30
    | {_LETTER}+(?:[-/'.&]{_LETTER}+)*                              # t-shirt, and/or, o'clock
    | (?=[\p{{L}}\p{{N}}\p{{S}}\#%&*@/()\[\]{{}}])[^`]\p{{M}}*      # a symbol or an unspaced character
    """.replace("UNSPACED", _UNSPACED),
    regex.VERBOSE | regex.VERSION1,
)
_SPLIT_POINT = regex.compile(rf"(?<=\w)(?={_CLITIC})|(?<=\bcan)(?=not\b)|(?<=\b(?:gon|wan))(?=na\b)")


def caption_words(caption: str) -> list[str]:
    """Lower-case words with clitics split off ("dog 's") and sentence punctuation dropped."""
    text = unicodedata.normalize("NFC", caption).lower().replace("’", "'")
    return _WORD.findall(_SPLIT_POINT.sub(" ", text))
