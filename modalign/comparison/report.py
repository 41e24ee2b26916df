"""A comparison as one self-contained HTML file."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from modalign.comparison.charts import curve_charts, method_colours, sweep_charts
from modalign.comparison.verdict import LOWER_IS_BETTER, METRIC_NAMES, Results
from modalign.datasets import Item, Media
from modalign.pages import media_uri, render
from modalign.storage import write_text

METRIC_DIGITS = {"mean_recall": 1, "accuracy": 1, "wer": 1, "cider": 1, "bleu4": 1, "loss": 3}
THUMBNAIL_PIXELS, PICTURE_PIXELS = 160, 400
DESCRIPTIONS = {
    "converter": "projects each region on its own.",
    "perceiver": "lets latents attend to all tokens.",
    "converter-linear": "is the converter at its natural size, one linear map.",
    "pool": "is a control: class token and mean, then a linear map.",
    "cca": "is a control that is solved in closed form.",
    "zero-shot": "is an aligned model as it is, with no training.",
    "baseline": "is the model that --baseline names, with no training.",
    "blind": "is a control: the same model, trained and asked with no picture or sound.",
    "llava": "is the converter in LLaVA's shape, with every token, and stands outside the verdict.",
    "lookup": "is a control: of the nearest training captions, the one that agrees most with the rest.",
    "converter+cca": "has the closed-form map beside its tokens, and stands outside the verdict.",
    "perceiver+cca": "has the closed-form map beside its tokens, and stands outside the verdict.",
}


@dataclass(frozen=True)
class QueryExample:
    """A test caption and what each method found for it."""

    query: str
    answer: Item
    results: dict[str, list[tuple[Item, bool]]]  # By method, best first: an item and whether it is right.
    ranks: dict[str, int]  # By method, the rank of the best right answer, from 1.


@dataclass(frozen=True)
class CaptionExample:
    """A test item and what each method wrote for it, or answered to its first `question`."""

    item: Item
    captions: dict[str, str]
    nearest_words: list[list[str]]  # For each of the converter's tokens.
    question: str = ""


def write_report(
    path: Path | str, results: Results, examples: Sequence[QueryExample | CaptionExample]
) -> None:
    methods = results["methods"]
    colours = method_colours(methods)
    uris: dict[int, str | None] = {}

    def packed(media: Media, modality: str) -> str | None:
        if id(media) not in uris:  # The methods mostly find the same items.
            uris[id(media)] = media_uri(
                media, modality, THUMBNAIL_PIXELS if results["metric"] == "mean_recall" else PICTURE_PIXELS
            )
        return uris[id(media)]

    page = render(
        "report.html",
        results=results,
        examples=examples,
        gaps=_gaps_by_metric(results),
        trained=[name for name, row in methods.items() if row["curves"]],
        corrected={name: row["corrected"] for name, row in methods.items() if row.get("corrected")},
        reranked={name: row["reranked"] for name, row in methods.items() if row.get("reranked")},
        curve_charts=curve_charts(results, colours),
        sweep_charts=sweep_charts(results, colours),
        colours=colours,
        descriptions=DESCRIPTIONS,
        metric_names=METRIC_NAMES,
        metric_digits=METRIC_DIGITS,
        lower_metrics=LOWER_IS_BETTER,
        packed=packed,
    )
    # A file name that is not valid UTF-8 must not cost the whole report.
    write_text(Path(path), page.encode(errors="replace").decode())


def _gaps_by_metric(results: Results) -> dict[str, list[Results]]:
    gaps = defaultdict(list)
    for pair in results["differences"].values():
        for metric, gap in {pair["metric"]: pair, **pair.get("others", {})}.items():
            gaps[metric].append({**pair, **gap, "interval": list(gap["interval"])})
    return dict(gaps)
