"""What was read, and what is wrong with it, without loading a model."""

from typing import Any

from modalign.datasets.checking import Problem
from modalign.datasets.loading import read_and_check
from modalign.datasets.messages import counted, printable
from modalign.datasets.split_names import SPLITS

EXAMPLE_ITEMS = 3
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
        "splits": {split: len(pairs.split(split)) for split in SPLITS},
        "carved": list(pairs.carved),
        "split_source": pairs.split_source,
        "columns": pairs.columns,
        "examples": [
            {"media": {key: media.name for key, media in item.media.items()}, "captions": list(item.captions)}
            for item in pairs.items[:EXAMPLE_ITEMS]
        ],
        "notes": list(pairs.notes),
        "bad_rows": pairs.skipped,
        "problems": [problem.text for problem in problems],
        "causes": _by_cause(problems),
        "fingerprint": pairs.fingerprint,
    }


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
    lines = [
        f"{report['name']}: {report['layout']}{', synthetic' if report['synthetic'] else ''}",
        f"{counted(report['items'], 'item')}, {counted(report['captions'], 'caption')}",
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
        "Examples": [_example_line(example) for example in report["examples"]],
        "Notes": report["notes"],
        f"Problems, in {counted(report['bad_rows'], 'row')}": problems,
    }
    for title, entries in sections.items():
        if entries:
            lines += ["", f"{title}:", *(f"  {entry}" for entry in entries)]
    if not report["problems"]:
        lines += ["", "No problems found."]
    return "\n".join(map(printable, lines))


def _example_line(example: dict[str, Any]) -> str:
    caption = example["captions"][0]
    if len(caption) > EXAMPLE_CHARACTERS:
        caption = caption[:EXAMPLE_CHARACTERS] + "..."
    return f"{' + '.join(example['media'].values())}: {caption}"
