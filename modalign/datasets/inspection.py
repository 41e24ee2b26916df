"""What `modalign inspect` reports: how a source was understood, and what is wrong with it."""

from typing import Any

from modalign.datasets.checking import Problem
from modalign.datasets.items import Item
from modalign.datasets.loading import read_and_check
from modalign.datasets.messages import counted, printable
from modalign.datasets.split_names import SPLITS

EXAMPLE_ITEMS = 3
EXAMPLE_TURNS = 4
EXAMPLE_PROBLEMS = 3
EXAMPLE_CHARACTERS = 100


def inspect_data(source: Any, **options: Any) -> dict[str, Any]:
    """Read as `load_pairs` does, but list bad rows under `problems`. The counts are of the good ones."""
    pairs, problems = read_and_check(source, **options)
    return {
        "name": pairs.name,
        "layout": pairs.layout,
        "synthetic": pairs.synthetic,
        "modalities": list(pairs.modalities),
        "items": len(pairs.items),
        "captions": sum(len(item.captions) for item in pairs.items),
        "conversations": sum(len(item.conversations) for item in pairs.items),
        "split_by_question": pairs.split_by_question,
        "splits": {split: len(pairs.split(split)) for split in SPLITS},
        "carved": list(pairs.carved),
        "split_source": pairs.split_source,
        "columns": pairs.columns,
        "examples": list(map(_example, pairs.items[:EXAMPLE_ITEMS])),
        "notes": list(pairs.notes),
        "bad_rows": pairs.skipped,
        "problems": [problem.text for problem in problems],
        "causes": _by_cause(problems),
        "fingerprint": pairs.fingerprint,
    }


def _example(item: Item) -> dict[str, Any]:
    example = {
        "media": {key: media.name for key, media in item.media.items()},
        "captions": list(item.captions),
    }
    if not item.conversations:
        return example
    turns = [
        {"role": role, "content": " ".join(p if isinstance(p, str) else f"[{p.media.name}]" for p in parts)}
        for role, parts in item.conversations[0].turns
    ]
    return {**example, "conversation": turns}


def _by_cause(problems: list[Problem]) -> list[dict[str, Any]]:
    """The commonest cause first."""
    causes: dict[str, dict[str, Any]] = {}
    for text, cause, rows in problems:
        entry = causes.setdefault(cause, {"cause": cause, "rows": 0, "examples": []})
        entry["rows"] += rows
        if len(entry["examples"]) < EXAMPLE_PROBLEMS:
            entry["examples"].append(text)
    return sorted(causes.values(), key=lambda entry: -entry["rows"])


def describe(report: dict[str, Any]) -> str:
    """The result of `inspect_data` as plain text for a terminal."""
    splits = [
        f"{split} {count:,}{' (carved)' if split in report['carved'] else ''}"
        for split, count in report["splits"].items()
    ]
    texts = counted(report["captions"], "caption")
    if report["conversations"]:
        texts = f"{counted(report['conversations'], 'conversation')}, {counted(report['captions'], 'answer')}"
    lines = [
        f"{report['name']}: {report['layout']}{', synthetic' if report['synthetic'] else ''}",
        f"{counted(report['items'], 'item')}, {texts}",
        f"Modalities: {', '.join(report['modalities']) or 'none'}",
        f"Splits: {', '.join(splits)}",
        f"Splits named by: {report['split_source'] or 'nothing'}",
    ]
    if columns := [f"{role} from {column!r}" for role, column in report["columns"].items()]:
        lines.append(f"Columns: {', '.join(columns)}")
    problems = []
    for entry in report["causes"]:
        problems.append(f"{counted(entry['rows'], 'row')}: {entry['cause']}")
        problems += [f"  {example}" for example in entry["examples"]]
    sections = {
        "Examples": [line for example in report["examples"] for line in _example_lines(example)],
        "Notes": report["notes"],
        f"Problems, in {counted(report['bad_rows'], 'row')}": problems,
    }
    for title, entries in sections.items():
        if entries:
            lines += ["", f"{title}:", *(f"  {entry}" for entry in entries)]
    if not report["problems"]:
        lines += ["", "No problems found."]
    return "\n".join(map(printable, lines))


def _example_lines(example: dict[str, Any]) -> list[str]:
    if turns := example.get("conversation"):
        return [f"{turn['role']}: {_shortened(turn['content'], 3)}" for turn in turns[:EXAMPLE_TURNS]]
    return [f"{' + '.join(example['media'].values())}: {_shortened(example['captions'][0])}"]


def _shortened(text: str, lines: int = 1) -> str:
    limit = lines * EXAMPLE_CHARACTERS
    return text if len(text) <= limit else text[:limit] + "..."
