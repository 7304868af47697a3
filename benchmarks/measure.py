"""Time, memory and tables."""

import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch


def one_thread() -> None:
    os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"
    torch.set_num_threads(1)


def milliseconds(calls: Sequence[Callable[[Any], Any]], inputs: Sequence[Any], seconds: float = 1.5) -> list[float]:
    """Each call's median time. They take turns in three rounds, so that a drifting machine treats all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for call in calls:
        call(inputs[0])
    for _, (call, own) in itertools.product(range(3), zip(calls, times, strict=True)):
        stop = time.perf_counter() + seconds / 3
        for given in itertools.cycle(inputs):
            start = time.perf_counter()
            result = call(given)  # noqa: F841  Kept until the next is made, as a loader keeps it.
            own.append(time.perf_counter() - start)
            if time.perf_counter() > stop:
                break
    return [1e3 * float(np.median(own)) for own in times]


def resident(name: str = "VmRSS", process: int | str = "self") -> float:
    """A process's memory in MB, on Linux."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) * 1024 / 1e6


def extra_memory(call: Callable[[], Any]) -> float:
    """By how many MB a call raises the process's peak. Use it inside ``alone``."""
    Path("/proc/self/clear_refs").write_text("5")
    before = resident()
    call()
    return resident("VmHWM") - before


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a new process, whose allocator hands freed memory back at once so that none hides a peak."""
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), one_thread) as pool:
            return pool.submit(function, *arguments).result()
    finally:
        del os.environ["MALLOC_MMAP_THRESHOLD_"]


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print Markdown, each row as soon as it is measured."""
    print()
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        cells = (f"{cell:,.0f}" if cell >= 100 else f"{cell:.3g}" for cell in row if isinstance(cell, float))
        print(
            "| " + " | ".join(next(cells) if isinstance(cell, float) else str(cell) for cell in row) + " |", flush=True
        )


def named(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def run(parts: Sequence[Callable[[], None]], wanted: Sequence[str]) -> None:
    """Run the parts that were named on the command line, or all."""
    names = {part.__name__: part for part in parts}
    if unknown := set(wanted) - set(names):
        raise SystemExit(f"There is no part named {sorted(unknown)}, only {list(names)}.")
    for name in wanted or names:
        one_thread()
        names[name]()
