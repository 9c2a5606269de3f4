"""Draws step time against calls from the output of `moshi-bridge bench --json`. Needs matplotlib.

usage: chart.py OUT.svg RESULTS.jsonl...
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt


def main(output: str, *results: str) -> None:
    lines: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for path in results:
        for result in map(json.loads, Path(path).read_text().splitlines()):
            lines[result["model"]].append((result["calls"], result["step_ms"]["p50"]))

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "moshi-bridge"})
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for model, points in lines.items():
        *_, weights, cache, device = model.split(", ")
        axes.plot(*zip(*points, strict=True), marker="o", label=f"{weights}, {cache}")
        axes.set_title(f"The whole step with full caches, {device}")
    axes.set(xlabel="calls in the step", ylabel="median, ms", xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
