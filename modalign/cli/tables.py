"""Results as tables for the terminal."""

from typing import Any

Rows = list[list[str]]
CAPTION_METRICS = {"cider": "CIDEr-D", "bleu4": "BLEU-4", "loss": "loss"}


def comparison_table(results: dict[str, Any]) -> Rows:
    metric, view = results["metric"], results["view"]
    details = ["BLEU-4", "loss"] if metric == "cider" else [f"R@1 {view}>text", f"R@1 text>{view}"]
    rows = [
        ["method", CAPTION_METRICS.get(metric, "mean recall"), *details, "tokens", "parameters", "training"]
    ]
    swept = [pair for point in results["sweep"] for pair in point["methods"].items()]
    others = [(name, method) for name, method in results["methods"].items() if name not in dict(swept)]
    for name, method in swept + others:
        low, high = method["intervals"][metric]
        if metric == "cider":
            figures = [f"{method['bleu4']:.1f}", f"{method['loss']:.3f}" if "loss" in method else ""]
        else:
            figures = [
                f"{method[direction]['R@1']:.1f}" for direction in (f"{view}_to_text", f"text_to_{view}")
            ]
        costs = [str(method["tokens"]), f"{method['parameters']:,}", f"{method['train_seconds']:.0f} s"]
        rows.append([name, f"{method[metric]:.1f} ({low:.1f} to {high:.1f})", *figures, *costs])
    return rows


def evaluation_table(figures: dict[str, Any]) -> Rows:
    if "cider" in figures:
        given = {"right media": figures, "wrong media": figures["wrong_media"]}
        body = [
            [name, *(f"{scores[metric]:.2f}" for metric in CAPTION_METRICS)] for name, scores in given.items()
        ]
        return [["given", *CAPTION_METRICS.values()], *body]
    rules = {"cosine": figures} | {rule: figures.get(rule, {}) for rule in ("corrected", "reranked")}
    body = [
        [f"{direction}, {rule}", *(f"{value:.1f}" for value in scores.values())]
        for rule, directions in rules.items()
        for direction, scores in directions.items()
        if "_to_" in direction
    ]
    return [["direction, rule", "R@1", "R@5", "R@10", "median rank"], *body]


def evaluation_summary(figures: dict[str, Any]) -> str:
    recall = f"Mean recall {figures['mean_recall']:.1f} on" if "mean_recall" in figures else "Scored"
    split = "all that are new to the model" if figures["split"] == "all" else f"the {figures['split']} split"
    return f"{recall} {figures['items']:,} items with {figures['captions']:,} captions: {split}."


def print_table(rows: Rows) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        print(first.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="  ")
