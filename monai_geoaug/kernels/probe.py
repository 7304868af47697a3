"""Whether the Triton kernels run on a card, and agree there with ``plain``."""

import importlib
import importlib.util
import threading
import warnings
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.kernels import plain
from monai_geoaug.kernels.types import LatticeMap, Source

_SHAPE = 9, 10, 11
_MOST_DIFFERENT = 0.005  # Of the voxels. A tie may fall either way.
_LOCK = threading.Lock()
_verdicts: dict[torch.device, ModuleType | None] = {}


def triton_kernels(device: torch.device) -> ModuleType | None:
    """``kernels.cuda``, unless Triton is missing or fails here. The first call compiles, and waits for the card."""
    if device not in _verdicts:
        with _LOCK:
            if device not in _verdicts:
                _verdicts[device], failure = _try(device) if importlib.util.find_spec("triton") else (None, None)
                if failure:
                    warnings.warn(
                        f"The Triton kernels cannot be used on {device}, so slower torch operations take their place. "
                        f"Triton needs a C compiler and Python's headers. The cause: {failure:.500}",
                        stacklevel=2,
                    )
    return _verdicts[device]


def _try(device: torch.device) -> tuple[ModuleType | None, str | None]:
    try:
        kernels = importlib.import_module("monai_geoaug.kernels.cuda")
        with torch.no_grad(), torch.device("cpu"):
            _compare(kernels, device)
    except Exception as error:  # Whatever a compiler, a driver or another version of Triton may raise.
        return None, repr(error)
    return kernels, None


def _compare(kernels: ModuleType, device: torch.device) -> None:
    rng, to_lattice = np.random.default_rng(0), np.diag([0.4, 0.35, 0.3, 1])
    field, image = (torch.from_numpy(rng.random(shape, np.float32)) for shape in ((3, 4, 5, 4), (2, *_SHAPE)))
    label = (plain.indices(_SHAPE, image).sum(0, keepdim=True) // 13).float()
    mapping = LatticeMap(to_lattice, 0.4 * field, np.linalg.inv(to_lattice))
    sources = [Source(image, "bilinear", -1.0), Source(label, "label", "reflection")]
    batches = [source._replace(values=source.values[None].to(device)) for source in sources]
    for own in (mapping, mapping.inverse()):
        expected = plain.warp(own, _SHAPE, sources)
        for found, truth in zip(kernels.warp_batch([own], _SHAPE, batches, [False]), expected, strict=True):
            _check(found[0], truth)
    (found,) = kernels.warp_batch([mapping], _SHAPE, [Source(batches[0].values, sharpen=0.1)], [False])
    _check(found[0], plain.sharpen(plain.warp(mapping, _SHAPE, [Source(image)])[0], 0.1))
    sums, truth = torch.ones(3, *_SHAPE, dtype=image.dtype).to(device), torch.ones(3, *_SHAPE, dtype=image.dtype)
    kernels.accumulator(mapping.inverse(), _SHAPE, device)(batches[0].values[0], sums[:2], sums[2])
    plain.accumulate(plain.sample, plain.map_grid(mapping.inverse(), _SHAPE), image, truth[:2], truth[2])
    _check(sums, truth)


def _check(found: Tensor, truth: Tensor) -> None:
    if (share := float((~found.cpu().isclose(truth, atol=1e-2)).float().mean())) > _MOST_DIFFERENT:
        raise ArithmeticError(f"{share:.0%} of the voxels of a trial differ from the reference.")
