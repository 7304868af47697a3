"""The study's tables and its plot, from whichever cells have been run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.accuracy import study
from benchmarks.accuracy.cohorts import DATA
from benchmarks.accuracy.study import Cell

Results = Mapping[Cell, Sequence[float]]
"""Each seed's Dice."""


def _spread(values: Sequence[float] | np.ndarray, sign: str = "") -> str:
    return f"{np.mean(values):{sign}.2f}" + (f" ± {np.std(values, ddof=1):.2f}" if len(values) > 1 else "")


def best_baseline(results: Results, data: str, labels: int) -> Cell | None:
    found = [cell for name in study.BASELINES if (cell := Cell(data, labels, name)) in results]
    return max(found, key=lambda cell: (len(results[cell]), np.mean(results[cell])), default=None)


def _paired(results: Results, cell: Cell, other: Cell) -> np.ndarray:
    """The differences on the seeds that both have."""
    return np.array([own - theirs for own, theirs in zip(results[cell], results[other], strict=False)])


def _row(results: Results, cell: Cell, best: Cell) -> list[str]:
    """Dice, its paired difference from the best baseline's, and the share of the way to the upper bound."""
    gain, upper = _paired(results, cell, best), study.upper_bound(cell.data)
    room = _paired(results, upper, best)[: len(gain)].mean() if upper in results else 0
    # Where nearly all scans are labelled, the room is noise.
    closed = f"{gain.mean() / room:.0%}" if room > 0.5 and gain.mean() > 0 else ""
    return [
        str(len(results[cell])),
        _spread(results[cell]),
        *(["", ""] if cell == best else [_spread(gain, "+"), closed]),
    ]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def tables(results: Results) -> str:
    """Markdown: one table for each data set and number of labels."""
    parts = []
    for data in DATA:
        for labels in study.LABELS:
            if (best := best_baseline(results, data, labels)) is None:
                continue
            cells = [Cell(data, labels, name, views) for name in study.ARMS for views in (None, *study.VIEWS)]
            rows = [[cell.title, *_row(results, cell, best)] for cell in cells if cell in results]
            if (upper := study.upper_bound(data)) in results and upper.labels != labels:
                rows.append([f"Affine, all {upper.labels} scans labelled", *_row(results, upper, best)])
            header = ["Arm", "Seeds", "Dice", "Against the best baseline", "Gap closed"]
            parts.append(f"### `{data}`, {labels} labelled\n\n{_table(header, rows)}")
    return "\n\n".join(parts)


def plot(results: Results, path: Path) -> None:
    """Dice against the number of labelled scans, for the cells that have all their seeds."""
    from matplotlib.figure import Figure

    figure, seeds = Figure(figsize=(9, 3.8), layout="constrained"), max(map(len, results.values()), default=1)
    for axes, data in zip(figure.subplots(1, len(DATA)), DATA, strict=True):
        lines = {"Best baseline": [best_baseline(results, data, labels) for labels in study.LABELS]}
        for name, views in study.PLOTTED:
            lines[Cell(data, 1, name, views).title] = [Cell(data, labels, name, views) for labels in study.LABELS]
        for n, (title, wanted) in enumerate(lines.items()):
            if cells := [cell for cell in wanted if cell and len(results.get(cell, ())) == seeds]:
                dice, places = np.array([results[cell] for cell in cells]), [cell.labels * 1.03**n for cell in cells]
                spread = dice.std(1, ddof=1) if seeds > 1 else None
                axes.errorbar(places, dice.mean(1), spread, marker="o", ms=4, lw=1.2, color=f"C{n}", label=title)
        if upper := results.get(study.upper_bound(data)):
            axes.axhline(np.mean(upper), color="grey", ls="--", label="Affine, all scans labelled")
        axes.set(title=data, xscale="log", xlabel="Labelled scans", ylabel="Dice")
        axes.set_xticks(study.LABELS, list(map(str, study.LABELS)))
        axes.minorticks_off()
        if axes.lines:
            axes.legend(fontsize=7, loc="lower right")
    figure.savefig(path, dpi=90)
