"""What a comparison showed, in words: what to use, which strategy won, and what to keep in mind."""

from collections.abc import Iterator
from typing import Any

from modalign.pages.rendering import number

type Results = dict[str, Any]  # The content of results.json.

METRIC_NAMES = {
    "mean_recall": "mean recall",
    "accuracy": "accuracy",
    "wer": "word error rate",
    "cider": "CIDEr-D",
    "bleu4": "BLEU-4",
    "loss": "held-out loss",
}
LOWER_IS_BETTER = ("wer", "loss")
BASELINES = {
    "pool": "the pool control",
    "cca": "the cca control",
    "blind": "the blind control",
    "lookup": "the lookup control",
    "baseline": "the untrained baseline",
    "wrong_media": "the same model given the wrong input",
    "zero-shot": "the zero-shot model",
}
BESIDE_CCA = "+cca"  # Ends the name of a strategy that has the closed-form map running beside it.
OUTSIDE_VERDICT = ("converter-linear", "llava")  # They show a shape, and are no contenders.
SMALL_TEST_SPLIT = 200
PARAMETER_TOLERANCE = 0.1


def recommend(results: Results) -> tuple[str, str]:
    """The cheapest method that is as good as the best, and a sentence with the reason and cost."""
    methods, metric = results["methods"], results["metric"]
    ranked = _best_first(results)
    best = ranked[0]
    undecided = [name for name in ranked[1:] if not _measurably_apart(results, name, best)]
    # A method whose seeds differ widely is measurably below nothing, however poor its score.
    low, high = methods[best]["intervals"][metric]
    as_good = [best, *(name for name in undecided if low <= methods[name][metric] <= high)]
    chosen = min(as_good, key=lambda name: methods[name]["train_seconds"])

    def standing(name: str) -> str:
        return f"{name}'s {number(methods[name][metric])}"

    score = f"its {METRIC_NAMES[metric]} of {number(methods[chosen][metric])}"
    if chosen != best:
        reason = f"{score} is not measurably worse than {standing(best)}, and it is the cheapest such method"
    elif len(as_good) > 1:
        reason = f"{score} is the best, and the methods that come as close as the test can tell cost more"
    elif undecided:
        reason = f"{score} is the best, and no other method's lies within its interval"
    elif len(ranked) > 1:
        reason = f"{score} is measurably better than {standing(ranked[1])}, the next best"
    else:
        reason = f"it is the only method in this run, so {score} is compared with nothing"
    kind = ", a control that neither strategy measurably beats" if chosen in BASELINES else ""
    if kind and not {"converter", "perceiver"} <= methods.keys():
        kind = ", a control"
    row = methods[chosen]
    training = (
        f"takes {_duration(row['train_seconds'])} to train"
        if row["train_seconds"] >= 0.05
        else "needs no training"
    )
    parameters = f" and has {number(row['parameters'], 0)} parameters" if row["parameters"] else ""
    return chosen, f"Use {chosen}{kind}: {reason}; it {training}{parameters}."


def _best_first(results: Results) -> list[str]:
    methods, metric = results["methods"], results["metric"]
    return sorted(methods, key=lambda name: -_sign(metric) * methods[name][metric])


def _sign(metric: str) -> int:
    return -1 if metric in LOWER_IS_BETTER else 1


def _measurably_apart(results: Results, first: str, second: str) -> bool:
    gaps = results["differences"]
    return (gaps.get(f"{first}-{second}") or gaps[f"{second}-{first}"])["measurable"]


def _duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{seconds:.{0 if seconds >= 1 else 1}f} s"


def verdict(results: Results) -> str:
    """One sentence on converter against perceiver: which, by how much, how surely, at what cost."""
    methods, metric = results["methods"], results["metric"]
    scores = {name: row[metric] for name, row in methods.items()}
    gap = results["differences"].get("converter-perceiver")
    if gap is None:
        best = _best_first(results)[0]
        return (
            "This run does not set the converter against the perceiver; its best "
            f"{METRIC_NAMES[metric]} is {number(scores[best])}, from {best}."
        )
    ahead, behind = (
        ("converter", "perceiver") if _sign(metric) * gap["difference"] >= 0 else ("perceiver", "converter")
    )
    low, high = sorted(
        _sign(metric) * (bound if ahead == "converter" else -bound) for bound in gap["interval"]
    )
    # An end that rounds to zero would hide which side of zero it is on.
    digits = 1 if abs(low) >= 0.05 else 2
    lead = number(abs(gap["difference"]), digits)
    interval = f"95% interval {number(low, digits)} to {number(high, digits)}"
    standing = f"{number(scores[ahead])} against {number(scores[behind])}"
    cost = _relative_cost(methods[ahead], methods[behind])
    if gap["measurable"]:
        return (
            f"The {ahead} beats the {behind} by {lead} points of {METRIC_NAMES[metric]} "
            f"({standing}; {interval}), and takes {cost}."
        )
    return (
        f"There is no measurable difference between the {ahead} and the {behind} in {METRIC_NAMES[metric]} "
        f"({standing}; a gap of {lead}, {interval}), and the {ahead} takes {cost}."
    )


def caveats(results: Results) -> list[str]:
    """What the verdict does not show, the gravest first."""
    return [*_weak_strategies(results), *_unequal_budgets(results), *_limits_of_the_test(results)]


def _relative_cost(row: Results, other: Results) -> str:
    ratios = [
        f"{row[key] / other[key]:.{1 if row[key] >= other[key] else 2}f}× the {name}"
        for key, name in (("train_seconds", "training time"), ("inference_ms", "inference time"))
        if row[key] and other[key]
    ]
    return " and ".join(ratios) or "too little time to measure"


def _weak_strategies(results: Results) -> Iterator[str]:
    metric, chance = results["metric"], results["chance"]
    strategies = _contenders(results)
    if chance is not None and (
        names := [name for name, row in strategies.items() if row["intervals"][metric][0] <= chance]
    ):
        yield f"Not measurably above chance ({number(chance)}): {_listed(names)}."
    for baseline, description in BASELINES.items():
        if names := [name for name in strategies if _fails_to_beat(results, name, baseline)]:
            subject = f"The {_listed(names)} {'does' if len(names) == 1 else 'do'}"
            meaning = {
                "wrong_media": "the captions owe nothing measurable to the input",
                "blind": "the answers owe nothing measurable to the input",
                "lookup": "writing captions has shown no gain over copying a training caption",
                **dict.fromkeys(
                    ("zero-shot", "baseline"), "training has shown no gain over that model as it is"
                ),
            }.get(baseline, "this run shows no gain over that simpler method")
            yield f"{subject} not measurably beat {description}, so {meaning}."
    for name, row in strategies.items():
        if row["curves"] and row["best_epoch"] == 0:
            yield f"Training never improved the {name} on validation, so it is as it was at step 0."


def _fails_to_beat(results: Results, name: str, baseline: str) -> bool:
    gap = results["differences"].get(f"{name}-{baseline}")
    return gap is not None and not (gap["measurable"] and _sign(results["metric"]) * gap["difference"] > 0)


def _unequal_budgets(results: Results) -> Iterator[str]:
    for point in results["sweep"] or [results]:
        contenders = _contenders(point)
        rival = "perceiver" if "perceiver" in contenders else next(iter(contenders), "")
        for name, row in contenders.items():
            for key, tolerance in (("tokens", 0), ("parameters", PARAMETER_TOLERANCE)):
                own, other = row[key], contenders[rival][key]
                if abs(own - other) > tolerance * max(own, other):
                    yield (
                        f"The budgets are not equal: the {name} has {number(own, 0)} {key} "
                        f"and the {rival} {number(other, 0)}."
                    )


def _contenders(table: Results) -> Results:
    others = (*BASELINES, *OUTSIDE_VERDICT)
    return {
        name: row
        for name, row in table["methods"].items()
        if name not in others and not name.endswith(BESIDE_CCA)
    }


def _limits_of_the_test(results: Results) -> Iterator[str]:
    data = results["data"]
    if results["start"] in ("cca", "aligned"):
        beside = "a closed-form map" if results["start"] == "cca" else "the encoders' own alignment"
        yield f"The strategies run beside {beside}, so this run measures what their tokens add to it."
    if results["folds"]:
        yield (
            f"The scores pool {results['folds']} cross-validation folds, each with a gallery of about "
            f"{results['gallery']:,} items, where chance is {number(results['chance'])}. A larger gallery "
            "gives lower recall. The saved models are those of the ordinary split."
        )
    elif len(results["seeds"]) == 1:
        yield (
            "With one seed, the intervals cover the choice of test items but leave out the luck of "
            "training, so they are too narrow. Use --seeds 3 before relying on a small gap."
        )
    elif results["settings"].get("init_from"):
        yield "All seeds start from one trained model, so the intervals leave out the luck of its training."
    if (items := results["tested"]) < SMALL_TEST_SPLIT:
        yield (
            f"Only {items} items were tested. The intervals are wide and approximate, can miss "
            "a real gap, and leave out any kind of item that so small a sample lacks."
        )
    if data["synthetic"]:
        yield "The data are synthetic. They show that the methods work, not which suits real data."
    if data["skipped"]:
        yield f"Rows skipped as unreadable, which count in no score: {data['skipped']:,}."
    if results["metric"] == "mean_recall":
        yield (
            "Retrieval puts no language model behind the tokens. Only the caption objective "
            "(--objective caption) speaks of a language model's token space."
        )


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
