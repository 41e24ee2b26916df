"""The content of a results.json, with invented figures."""

from itertools import combinations

SCORES = {"converter": 68.4, "perceiver": 70.6, "converter-linear": 67.1, "pool": 65.9, "cca": 62.0}


def gap(first, second, metric, value, margin=1.5):
    interval = [value - margin, value + margin]
    measured = {"difference": value, "interval": interval, "measurable": abs(value) > margin}
    return {"first": first, "second": second, "metric": metric, **measured}


def recalls(score, modality_sets):
    direction = {"R@1": score - 22, "R@5": score + 7, "R@10": score + 15, "median_rank": 2.0}
    rows = {
        name: direction
        for modality_set in modality_sets
        for name in (f"{modality_set}_to_text", f"text_to_{modality_set}")
    }
    return {**rows, "mean_recall": score}


def method(name, score, objective, modality_sets, tokens=16):
    metric = "mean_recall" if objective == "retrieval" else "cider"
    cost = 2.0 if name == "perceiver" else 1.0
    curves = [
        [
            {
                "epoch": epoch,
                "seconds": 3.0 * epoch,
                "loss": 4 / epoch**0.5 + cost / 9 + seed / 30 if epoch else None,
                "validation": score - 9 / (1 + epoch) + seed / 4,
            }
            for epoch in range(9)
        ]
        for seed in range(0 if name == "cca" else 3)
    ]
    row = {
        "intervals": {metric: [score - 1.9, score + 1.9]},
        "by_view": {modality_set: score / (1 + index) for index, modality_set in enumerate(modality_sets)},
        "parameters": 1_250_000,
        "tokens": tokens,
        "tokens_in": 257,
        "train_seconds": 74.0 * cost,
        "inference_ms": 0.21 * cost,
        "inference_mflops": 2.5 * tokens + 150 * (cost - 1),
        "best_epoch": 8 if curves else 0,
        "seeds": [],
        "curves": curves,
    }
    if objective == "caption":
        row["intervals"] |= {"bleu4": [18.0, 21.0], "loss": [2.31, 2.39]}
        wrong = {"cider": 6.2, "bleu4": 2.9, "loss": 3.412}
        return {**row, "cider": score, "bleu4": 19.5, "loss": 2.35, "wrong_media": wrong}
    row["intervals"][f"{modality_sets[0]}_to_text R@1"] = [score - 25, score - 19]
    if name == "perceiver":
        row["reranked"] = {**recalls(score + 3, modality_sets), "rule": "matching head", "ms_per_query": 4.2}
    return {**row, **recalls(score, modality_sets), "corrected": recalls(score + 2, modality_sets)}


def made_up_results(objective="retrieval", modality_sets=("image",), scores=SCORES, budgets=()):
    metric = "mean_recall" if objective == "retrieval" else "cider"
    pairs = combinations(scores, 2)
    differences = {
        f"{first}-{second}": gap(first, second, metric, scores[first] - scores[second])
        for first, second in pairs
    }
    if objective == "caption":
        for pair in differences.values():
            pair["others"] = {"loss": {"difference": -0.02, "interval": [-0.03, -0.01], "measurable": True}}
    sweep = [
        {
            "tokens": tokens,
            "methods": {
                "converter": method("converter", 69 - 9 / tokens, objective, modality_sets, tokens),
                "perceiver": method("perceiver", 70 - 2 / tokens, objective, modality_sets, tokens),
            },
            "differences": {"converter-perceiver": gap("converter", "perceiver", metric, -1 - 7 / tokens)},
        }
        for tokens in budgets
    ]
    return {
        "objective": objective,
        "metric": metric,
        "view": modality_sets[0],
        "views": list(modality_sets),
        "chance": 0.5 if objective == "retrieval" else None,
        "seeds": [0, 1, 2],
        "start": "teacher",
        "folds": 0,
        "gallery": 1000,
        "tested": 1000,
        "command": "modalign compare --data photos --seeds 3",
        "settings": {"epochs": 8, "preset": "fast"},
        "hardware": "2 cores",
        "encoders": {"image": "facebook/dinov2-small", "text": "sentence-transformers/all-MiniLM-L6-v2"},
        "data": {
            "name": "photos",
            "synthetic": False,
            "items": {"train": 6000, "val": 1000, "test": 1000},
            "captions": {"train": 30000, "val": 5000, "test": 5000},
            "skipped": 0,
            "notes": [],
        },
        "advice": "The advice.",
        "verdict": "The verdict.",
        "caveats": ["A caveat."],
        "methods": {name: method(name, score, objective, modality_sets) for name, score in scores.items()},
        "differences": differences,
        "sweep": sweep,
    }
