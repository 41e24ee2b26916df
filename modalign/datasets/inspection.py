"""What was read, and what is wrong with it, without loading a model."""

from typing import Any

from modalign.datasets.items import SPLITS
from modalign.datasets.loading import read_and_check
from modalign.datasets.messages import counted, printable

EXAMPLE_ITEMS = 3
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
        "examples": [
            {"media": {key: media.name for key, media in item.media.items()}, "captions": list(item.captions)}
            for item in pairs.items[:EXAMPLE_ITEMS]
        ],
        "notes": list(pairs.notes),
        "bad_rows": pairs.skipped,
        "problems": problems,
        "fingerprint": pairs.fingerprint,
    }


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
    ]
    sections = {
        "Examples": [_example_line(example) for example in report["examples"]],
        "Notes": report["notes"],
        f"Problems, in {counted(report['bad_rows'], 'row')}": report["problems"],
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
