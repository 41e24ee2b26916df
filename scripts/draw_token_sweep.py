"""Draw quality against the token budget, a panel for each comparison that swept over --tokens."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from modalign.comparison.charts import COLOURS
from modalign.comparison.verdict import METRIC_NAMES

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("runs", nargs="+", type=Path, help="The comparisons' folders.")
parser.add_argument("--out", type=Path, default=Path("token_sweep.png"))
arguments = parser.parse_args()

figure = Figure(figsize=(4 * len(arguments.runs), 3.2), layout="constrained")
for axes, run in zip(figure.subplots(1, len(arguments.runs), squeeze=False)[0], arguments.runs, strict=True):
    results = json.loads((run / "results.json").read_bytes())
    if not results["sweep"]:
        parser.error(f"{run} has one token budget only.")
    metric, budgets = results["metric"], [point["tokens"] for point in results["sweep"]]
    for name in results["sweep"][0]["methods"]:
        rows = [point["methods"][name] for point in results["sweep"]]
        lows, highs = zip(*(row["intervals"][metric] for row in rows), strict=True)
        (line,) = axes.plot(budgets, [row[metric] for row in rows], "o-", color=COLOURS.get(name), label=name)
        axes.fill_between(budgets, lows, highs, color=line.get_color(), alpha=0.12, linewidth=0)
    axes.set(xscale="log", xlabel="tokens", ylabel=METRIC_NAMES[metric], title=results["objective"])
    axes.set_xticks(budgets, map(str, budgets))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
figure.axes[0].legend(frameon=False)
figure.savefig(arguments.out, dpi=110)
