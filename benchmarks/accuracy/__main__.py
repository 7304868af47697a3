"""Run the accuracy study, or what is left of it. Stop it at any time: finished runs are kept under runs/accuracy."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.accuracy import report, store, study, tuning
from benchmarks.accuracy.cohorts import DATA


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument(
        "task",
        nargs="?",
        default="run",
        choices=["run", "report", "tune"],
        help="run: every cell, on the test splits. report: only those that are done. tune: the search for settings.",
    )
    parser.add_argument("--data", nargs="+", choices=list(DATA), default=list(DATA))
    parser.add_argument("--labels", nargs="+", type=int, choices=study.LABELS, default=study.LABELS)
    parser.add_argument("--arms", nargs="+", choices=list(study.ARMS), default=list(study.ARMS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--longer", type=int, default=1, metavar="N", help="train for N times the steps")
    parser.add_argument("--out", type=Path, default=store.FOLDER, help="where accuracy.md and accuracy.png go")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    DATA.update({name: data._replace(steps=data.steps * args.longer) for name, data in DATA.items()})
    if args.task == "tune":
        tuning.search(args.data)
        return
    results, seeds = {}, range(args.seeds)
    for cell in study.cells():
        wanted = cell.data in args.data and cell.arm in args.arms
        wanted &= cell.labels in args.labels or cell == study.upper_bound(cell.data)
        chosen = seeds if wanted and args.task == "run" else itertools.takewhile(cell.is_done, seeds)
        if found := [cell.dice(seed) for seed in chosen]:
            results[cell] = found
        shown = " ".join(f"{dice:.2f}" for dice in found) or "not run"
        print(f"{cell.data}, {cell.labels} labelled, {cell.title}: {shown}", flush=True)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "accuracy.md").write_text(report.tables(results) + "\n", encoding="utf-8")
    report.plot(results, args.out / "accuracy.png")
    print(f"Wrote accuracy.md and accuracy.png to {args.out}.")


if __name__ == "__main__":
    main()
