"""Results as tables for the terminal."""

from typing import Any

type Rows = list[list[str]]
TEXT_METRICS = {"accuracy": "accuracy", "wer": "WER", "cider": "CIDEr-D", "bleu4": "BLEU-4", "loss": "loss"}


def comparison_table(results: dict[str, Any]) -> Rows:
    metric, modality_set = results["metric"], results["view"]
    first = next(iter(results["methods"].values()))
    others = [name for name in TEXT_METRICS if name in first and name != metric]
    directions = {
        f"{modality_set}_to_text": f"R@1 {modality_set}>text",
        f"text_to_{modality_set}": f"R@1 text>{modality_set}",
    }
    directions = {name: title for name, title in directions.items() if name in first}
    details = [*(TEXT_METRICS[name] for name in others), *directions.values()]
    rows = [["method", TEXT_METRICS.get(metric, "mean recall"), *details, "tokens", "parameters", "training"]]
    swept = [pair for point in results["sweep"] for pair in point["methods"].items()]
    unswept = [(name, method) for name, method in results["methods"].items() if name not in dict(swept)]
    for name, method in swept + unswept:
        low, high = method["intervals"][metric]
        figures = [f"{method[key]:.{3 if key == 'loss' else 1}f}" if key in method else "" for key in others]
        figures += [f"{method[direction]['R@1']:.1f}" for direction in directions]
        costs = [str(method["tokens"]), f"{method['parameters']:,}", f"{method['train_seconds']:.0f} s"]
        rows.append([name, f"{method[metric]:.1f} ({low:.1f} to {high:.1f})", *figures, *costs])
    return rows


def evaluation_table(figures: dict[str, Any]) -> Rows:
    if metrics := [name for name in TEXT_METRICS if name in figures]:
        given = {"right media": figures, "wrong media": figures.get("wrong_media")}
        body = [
            [name, *(f"{scores[metric]:.2f}" for metric in metrics)]
            for name, scores in given.items()
            if scores
        ]
        return [["given", *(TEXT_METRICS[name] for name in metrics)], *body]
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
    texts = "questions" if "questions" in figures else "captions"
    return f"{recall} {figures['items']:,} items with {figures[texts]:,} {texts}: {split}."


def print_table(rows: Rows) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        print(first.ljust(widths[0]), *map(str.rjust, rest, widths[1:], strict=True), sep="  ")
