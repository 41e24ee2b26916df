"""What each column of a table holds, going by its name."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from modalign.datasets.messages import examples
from modalign.datasets.options import ReadOptions
from modalign.errors import ModalignError

# Each list is in order of preference.
CAPTION_NAMES = (
    *("caption", "captions", "text", "txt", "sentence", "sentences", "description"),
    *("transcription", "transcript", "comment", "title"),
)
CONVERSATION_NAMES = ("conversations", "messages", "conversation", "dialogue")
QUESTION_NAMES = ("question", "question_text", "questions", "query", "prompt", "instruction", "problem", "q")
ANSWER_NAMES = (
    *("answers", "answer", "answer_text", "multiple_choice_answer", "direct_answers"),
    *("response", "completion", "output", "solution", "a"),
)
FILE_NAMES = ("filepath", "file_path", "file_name", "filename", "path", "file")
MEDIA_NAMES = {
    modality: (*words, *(f"{word}_{ending}" for word in words[:2] for ending in (*FILE_NAMES, "name")))
    for modality, words in {
        "image": ("image", "img", "picture", "photo", "jpg", "png"),
        "audio": ("audio", "sound", "wav", "flac", "mp3"),
    }.items()
}
TIME_NAMES = {
    role: re.compile(
        rf"(?:(?:segment|seg|clip|audio|time)_)?(?:{words})(?:_?time)?"
        r"(?:_?[(\[]?(?:s|secs?|seconds|(?P<unit>ms|msec|milliseconds|samples?|frames?))[)\]]?)?"
    )
    for role, words in {
        "start": "start|begin|onset|offset",
        "end": "end|stop|offset",
        "duration": "duration|dur",
    }.items()
}
MEDIA_FLAGS = "--image-column or --audio-column"
PLAIN_TYPES = re.compile(r"(large_)?string|u?int|bool|dictionary")  # As Arrow names them.
_NUMBERED_CAPTION = re.compile(r"caption_?\d+")
# "images", "image_2", "left_image": only a conversation can hold more than one. Ordered as listed here.
_POSITIONS = ("first", "second", "third", "left", "right", "before", "after", "a", "b", "c", "d")
_POSITION = "|".join(_POSITIONS)
SEVERAL_MEDIA = {
    modality: re.compile(
        rf"(?:({_POSITION})_)?(?:{'|'.join(names)})(?:s|_?(\d+)|_({_POSITION}))?(?:_path|_file)?"
    )
    for modality, names in MEDIA_NAMES.items()
}
MAX_COLUMNS_SHOWN = 30


class NotACaptionFile(ModalignError):
    """A file holds something else. In a folder, that is a reason to look at the next one."""


@dataclass
class Columns:
    """Normalised column names, and in `written` each one's own spelling.

    Attributes:
        media: By modality. Under None is a column with files of either kind.
        more_media: The modality of each further column of a conversation's media.
        dialogue: By role: "conversation", or "question" and "answer". Empty if captions are read.
        others: By role: "split", "group", and the "start", "end" and "duration" of a segment.
        may_infer_media: Whether the media's column may be told by its values.
    """

    source: str
    written: dict[str, str]
    captions: list[str] = field(default_factory=list)
    media: dict[str | None, str] = field(default_factory=dict)
    more_media: dict[str, str] = field(default_factory=dict)
    dialogue: dict[str, str] = field(default_factory=dict)
    others: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    may_infer_media: bool = True

    @property
    def names(self) -> list[str]:
        return [*self.captions, *self.dialogue.values(), *self.media_names, *self.others.values()]

    @property
    def media_names(self) -> dict[str, str | None]:
        """Every column of media, with its modality."""
        return {name: modality for modality, name in self.media.items()} | self.more_media

    @property
    def lists(self) -> list[str]:
        """The columns in which a cell may hold a list."""
        texts = [name for role, name in self.dialogue.items() if role != "question"]
        return [*texts, *self.media_names] if texts else self.captions

    @property
    def unused(self) -> list[str]:
        used = self.names
        return [name for name in self.written if name not in used]

    def refusal(self, missing: str, flag: str) -> NotACaptionFile:
        found = examples([repr(name[:60]) for name in self.written.values()], MAX_COLUMNS_SHOWN) or "none"
        return NotACaptionFile(
            f"{self.source} has no {missing}. Its columns are: {found}. Pick one with {flag}."
        )

    def chosen(self, name: str, flag: str) -> str:
        if normalise(name) not in self.written:
            raise self.refusal(f"column {name!r}", flag)
        return normalise(name)

    def usual(self, names: Iterable[str], flag: str) -> str | None:
        unused = self.unused
        present = [name for name in names if name in unused]
        if len(present) > 1:
            first, *others = (repr(self.written[name]) for name in present)
            self.notes.append(f"The column {first} is used, not {' or '.join(others)}. {flag} picks another.")
        return present[0] if present else None

    def take(self, role: str, chosen: str | None, names: Iterable[str]) -> None:
        """Find the column of the questions or of the answers."""
        flag = f"--{role}-column"
        if not (name := self.chosen(chosen, flag) if chosen else self.usual(names, flag)):
            raise self.refusal(f"{role} column", flag)
        self.dialogue = {role: name} | self.dialogue


@functools.lru_cache(maxsize=1024)
def normalise(name: object) -> str:
    """One spelling for "File Name", "fileName" and "file-name"."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", str(name).replace("\ufeff", "").strip())
    return re.sub(r"[\s_-]+", "_", words).casefold()


def chosen_media_columns(options: ReadOptions) -> dict[str, str]:
    """The column that the user gave for each modality."""
    chosen = {"image": options.image_column, "audio": options.audio_column, **options.media_columns}
    return {modality: column for modality, column in chosen.items() if column}


def find_columns(header: Iterable[object], source: str, options: ReadOptions) -> Columns:
    """A table needs captions or conversations. A column with media may still be found by its values."""
    columns = Columns(source, {normalise(name): str(name).strip() for name in header})
    for modality, name in chosen_media_columns(options).items():
        flag = f"--{modality}-column" if modality in MEDIA_NAMES else "--media-columns"
        columns.media[modality] = columns.chosen(name, flag)
    columns.may_infer_media = not columns.media
    if options.caption_column:
        columns.captions = [columns.chosen(options.caption_column, "--caption-column")]
    if options.split_column and not options.ignores_splits:
        columns.others["split"] = columns.chosen(options.split_column, "--split-column")
    elif "split" in columns.unused:
        columns.others["split"] = "split"

    for modality, names in MEDIA_NAMES.items():
        if modality not in columns.media and (usual := columns.usual(names, f"--{modality}-column")):
            columns.media[modality] = usual
    if file := columns.usual(FILE_NAMES, MEDIA_FLAGS):
        columns.media[None] = file
    _find_texts(columns, options)
    if columns.dialogue:
        _find_more_media(columns, options)
    elif not columns.captions and not columns.media:
        raise columns.refusal(
            "caption column and no picture or sound column", f"--caption-column, and one with {MEDIA_FLAGS}"
        )
    elif not columns.captions:
        raise columns.refusal("caption column", "--caption-column, or --question-column and --answer-column")

    for role, pattern in TIME_NAMES.items():
        # An offset is a start, unless there is an onset.
        times = sorted(filter(pattern.fullmatch, columns.unused), key=lambda name: "offset" in name)
        if times and (role != "end" or "offset" not in times[0] or "onset" in columns.others["start"]):
            columns.others[role] = times[0]
    if options.group_column:
        columns.others["group"] = columns.chosen(options.group_column, "--group-column")
    return columns


def _find_texts(columns: Columns, options: ReadOptions) -> None:
    """A table that names both its media and its captions holds captions, unless the caller asks otherwise."""
    unused, numbered = set(columns.unused), list(filter(_NUMBERED_CAPTION.fullmatch, columns.unused))
    is_chosen = options.question_column or options.answer_column
    has_questions = is_chosen or (unused & {*QUESTION_NAMES} and unused & {*ANSWER_NAMES})
    has_messages = not is_chosen and unused & {*CONVERSATION_NAMES}
    has_captions = columns.captions or (columns.media and (numbered or unused & {*CAPTION_NAMES}))

    if (has_messages or has_questions) and (options.asks_for_conversations or not has_captions):
        columns.captions = []
        if has_messages:
            columns.dialogue["conversation"] = next(name for name in CONVERSATION_NAMES if name in unused)
            columns.may_infer_media = False  # Text alone has ids too.
        else:
            columns.take("answer", options.answer_column, ANSWER_NAMES)
            columns.take("question", options.question_column, QUESTION_NAMES)
        return
    if has_messages or has_questions:
        columns.notes.append("The captions are read. --objective answer reads the conversations instead.")
    if numbered and not columns.captions:
        columns.captions = ["caption", *numbered] if "caption" in unused else numbered
    elif not columns.captions and (caption := columns.usual(CAPTION_NAMES, "--caption-column")):
        columns.captions = [caption]


def _find_more_media(columns: Columns, options: ReadOptions) -> None:
    def position(match: re.Match[str]) -> int:
        word = match[1] or match[3]
        return _POSITIONS.index(word) if word else int(match[2] or 0)

    for modality, pattern in SEVERAL_MEDIA.items():
        # A second usual name, such as "image_path" beside "image", is the same file again.
        names = [name for name in columns.unused if name not in MEDIA_NAMES[modality]]
        for match in sorted(filter(None, map(pattern.fullmatch, names)), key=position):
            if modality not in columns.media:
                columns.media[modality] = match[0]
            elif modality not in chosen_media_columns(options):
                columns.more_media[match[0]] = modality
