"""Placeholders: where in a prompt the fused prefix goes."""

import re
from collections.abc import Sequence

from modalign.errors import ModalignError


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
    placeholder = re.compile("|".join(map(re.escape, {*expected, "<image>", "<audio>"})))
    found = placeholder.findall(prompt)
    if sorted(found) != sorted(expected):
        raise ModalignError(
            f"The prompt must hold {' and '.join(expected)} exactly once, to match the inputs, and no "
            f"other placeholder, but it holds {', '.join(found) or 'none'}. "
            f'For example: "{"".join(expected)} A caption:"'
        )
    before, *after = placeholder.split(prompt)
    return before, "".join(after)
