"""Times moshi-bridge and Kyutai's PyTorch on this CPU, in turns, and prints a Markdown table.

Run it on a quiet machine, after `cargo build --release`, with a Python that has `torch` and `moshi`. The 7B's row needs
17 GB of memory. It exits with 1 if a row misses the target.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

TARGET = 2.5
HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Comparison:
    title: str
    ours: list[str]
    theirs: list[str]
    common: list[str]
    rounds: int


COMPARISONS = {
    "mimi": Comparison(
        "Mimi there and back", ["--model", "echo"], ["mimi"], ["--calls", "1,5", "--steps", "40"], rounds=3
    ),
    # PyTorch attends over its whole ring however little is in it, so it gets a short ring.
    "7b": Comparison(
        "7B step, short cache: INT4 against bf16",
        ["--model", "seeded-7b", "--weights", "int4", "--short-caches"],
        ["step", "--context", "8"],
        ["--calls", "1", "--steps", "10"],
        rounds=1,
    ),
}


def medians(command: list[str]) -> dict[int, float]:
    """The median milliseconds of a step for each number of calls, from a command that prints JSON lines."""
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    errors = [line["error"] for line in lines if "error" in line]
    if result.returncode or errors:
        sys.exit(f"`{' '.join(command)}` failed: {errors[0] if errors else f'exit status {result.returncode}'}")
    return {line["calls"]: line["step_ms"]["p50"] for line in lines if "step_ms" in line}


def compare(comparison: Comparison, binary: Path) -> bool:
    """Prints the rows, with each side's best round, and says whether all meet the target."""
    common = ["--device", "cpu", *comparison.common]
    our_rounds, their_rounds = [], []
    for _ in range(comparison.rounds):
        our_rounds.append(medians([str(binary), "bench", "--json", *comparison.ours, *common]))
        their_rounds.append(medians([sys.executable, str(HERE / "pytorch.py"), *comparison.theirs, *common]))
    ratios = []
    for calls in our_rounds[0]:
        ours, theirs = (min(times[calls] for times in rounds) for rounds in (our_rounds, their_rounds))
        ratios.append(theirs / ours)
        print(f"| {comparison.title} | {calls} | {ours:.1f} | {theirs:.1f} | {ratios[-1]:.2f}x |", flush=True)
    return min(ratios) >= TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(COMPARISONS))
    parser.add_argument("--binary", type=Path, default=HERE.parents[1] / "target/release/moshi-bridge")
    arguments = parser.parse_args()
    if not arguments.binary.is_file():
        parser.error(f"{arguments.binary} does not exist; run `cargo build --release`")
    print("| Measure | Calls | moshi-bridge, ms | PyTorch, ms | Speed-up |\n|---|---|---|---|---|", flush=True)
    chosen = [comparison for name, comparison in COMPARISONS.items() if arguments.only in (None, name)]
    met = [compare(comparison, arguments.binary.resolve()) for comparison in chosen]
    if not all(met):
        sys.exit(f"a row misses the target of {TARGET}x")


if __name__ == "__main__":
    main()
