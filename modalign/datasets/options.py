"""How to read a data set. The command line makes its flags from this."""

from dataclasses import dataclass, field
from typing import ClassVar


@dataclass(frozen=True)
class ReadOptions:
    """Settings for a data set that is not recognised as it stands.

    Args:
        media_root: The folder that relative media paths start from. By default, the caption file's.
        encoding: The text encoding of the caption files, such as cp1252 or utf-16.
        skip_bad: Drop and count rows with missing or broken media or an empty caption, instead of stopping.
        caption_column: The column that holds the captions.
        image_column: The column that holds the pictures.
        audio_column: The column that holds the sounds.
        split_column: The column that says train, val or test. "none" carves new splits, whatever is named.
        media_columns: The column for each modality of your own, such as {"sensor": "recording"}.
        group_column: A column such as speaker or patient. Rows with one value stay in one carved split.
        question_column: The column that holds the questions.
        answer_column: The column that holds the answer, or a list of right answers.
    """

    media_root: str | None = None
    encoding: str = "utf-8"
    skip_bad: bool = False
    caption_column: str | None = None
    image_column: str | None = None
    audio_column: str | None = None
    split_column: str | None = None
    media_columns: dict[str, str] = field(default_factory=dict)
    group_column: str | None = field(default=None, kw_only=True)
    question_column: str | None = field(default=None, kw_only=True)
    answer_column: str | None = field(default=None, kw_only=True)

    prefers_conversations: ClassVar[bool] = False

    @property
    def asks_for_conversations(self) -> bool:
        return bool(self.prefers_conversations or self.question_column or self.answer_column)

    @property
    def ignores_splits(self) -> bool:
        return self.split_column == "none"


class ConversationOptions(ReadOptions):
    """For data with both captions and conversations, read the second. The objective decides, not a flag."""

    prefers_conversations = True
