"""Faster ways to run the plain kernels on CUDA. They have yet to pass on a real card, so they are off by default.

``GEOAUG_CUDA=graphs`` replays shooting from a CUDA graph, since it is bound by its hundreds of launches.
``GEOAUG_CUDA=compile`` fuses upsampling and resampling with ``torch.compile``. ``graphs,compile`` does both.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from monai_geoaug.kernels import plain
from monai_geoaug.kernels.types import LatticeMap, Operators, Source

_MOST_GRAPHS = 64
_LOCK = threading.Lock()
_graphs: dict[tuple[Operators, torch.Size, int], _Graph] = {}


def wanted(option: str) -> bool:
    return option in os.environ.get("GEOAUG_CUDA", "").split(",")


class _Graph:
    """One shooting of fixed sizes. ``torch.cuda.graph`` is avoided, as it waits for every other thread's work."""

    def __init__(self, momentum: Tensor, operators: Operators, steps: int) -> None:
        self._momentum, self._graph, self._done = momentum.clone(), torch.cuda.CUDAGraph(), torch.cuda.Event()
        current, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(current)
        with torch.cuda.stream(side):
            plain.shoot(self._momentum, operators, steps)  # cuBLAS cannot set itself up during a capture.
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._results = plain.shoot(self._momentum, operators, steps)
            finally:
                self._graph.capture_end()
            self._done.record()

    def replay(self, momentum: Tensor) -> tuple[Tensor, Tensor]:
        self._done.wait()  # The last caller may have been on another stream.
        self._momentum.copy_(momentum)
        self._graph.replay()
        results = self._results[0].clone(), self._results[1].clone()
        self._done.record()
        return results


def shoot(momentum: Tensor, operators: Operators, steps: int) -> tuple[Tensor, Tensor]:
    key = operators, momentum.shape, steps
    with _LOCK, torch.cuda.device(momentum.device), torch.inference_mode(False), torch.no_grad():
        if key not in _graphs and len(_graphs) < _MOST_GRAPHS:
            _graphs[key] = _Graph(momentum, operators, steps)
        return _graphs[key].replay(momentum) if key in _graphs else plain.shoot(momentum, operators, steps)


def warp_at_once(
    before: Tensor, displacement: Tensor, after: Tensor, shape: Sequence[int], sources: Sequence[Source]
) -> list[Tensor]:
    """``plain.warp`` with no slabs and no host arrays: one graph for a compiler, which keeps no grid in memory."""
    points = plain.map_points(LatticeMap(before, displacement, after), plain.indices(shape, displacement))  # type: ignore[arg-type]
    return [plain.sample(source, points) for source in sources]


@functools.cache
def _compiled() -> Callable[..., list[Tensor]]:
    return torch.compile(warp_at_once)


def warp(mapping: LatticeMap, shape: Sequence[int], sources: Sequence[Source]) -> list[Tensor]:
    before, after = (plain.upload(matrix, mapping.displacement) for matrix in (mapping.before, mapping.after))
    return _compiled()(before, mapping.displacement, after, tuple(shape), list(sources))
