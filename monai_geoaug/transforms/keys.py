"""What each key of a dictionary is, and where it lies."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from monai.utils import issequenceiterable
from torch import Tensor
from torch.utils.data import get_worker_info

from monai_geoaug.geometry import images
from monai_geoaug.kernels import Mode, Padding

TIE_KEY = "geodesic_tie"
IMAGE_KEYS, LABEL_KEYS = ("image", "img"), ("label", "seg", "mask")

type Modes = str | Sequence[str | None] | Mapping[Hashable, str] | None
type Paddings = str | float | Sequence[str | float] | Mapping[Hashable, str | float]


class Interpolation(NamedTuple):
    """How one key is resampled."""

    mode: Mode
    padding: Padding


def _per_key(name: str, given: Any, keys: Sequence[Hashable], default: Any) -> list[Any]:
    if isinstance(given, Mapping):
        if unknown := [key for key in given if key not in keys]:
            raise ValueError(f"{name} names {unknown}, which are not among the keys {list(keys)}.")
        return [given.get(key, default) for key in keys]
    values = list(given) if issequenceiterable(given) else [given] * len(keys)
    if len(values) != len(keys):
        raise ValueError(f"{name} needs one value, or one for each of the keys {list(keys)}, not {given!r}.")
    return values


def readings(keys: Sequence[Hashable], mode: Modes, padding_mode: Paddings) -> dict[Hashable, Interpolation]:
    result = {}
    modes, paddings = _per_key("mode", mode, keys, None), _per_key("padding_mode", padding_mode, keys, "border")
    for key, given, padding in zip(keys, modes, paddings, strict=True):
        if given is None and key not in IMAGE_KEYS + LABEL_KEYS:
            raise ValueError(
                f"It is unclear whether {key!r} holds intensities or labels. Pass mode=, with 'bilinear' or 'label' "
                "for each key."
            )
        name = ("bilinear" if key in IMAGE_KEYS else "label") if given is None else given
        result[key] = Interpolation(images.as_mode(name), images.as_padding(padding))
    return result


def as_device(device: str | torch.device | None) -> torch.device | None:
    """A bare ``"cuda"`` is the card that is current now: in a loader's threads it would be the first."""
    device = None if device is None else torch.device(device)
    if device is not None and device.type == "cuda" and device.index is None and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return device


def check_usable(device: torch.device | None) -> None:
    if device is not None and device.type == "cuda" and get_worker_info() is not None and torch.cuda._is_in_bad_fork():
        raise RuntimeError(
            "CUDA cannot be used in a forked loader worker. Leave device= out and put RandGeodesicBatchd after the "
            "loader, or use ThreadDataLoader(num_workers=0) or multiprocessing_context='spawn'."
        )


def on_device(values: Tensor, device: torch.device | None) -> Tensor:
    check_usable(device)
    return values if device is None else values.to(device, non_blocking=device.type != "cpu")


def edge_key(keys: Collection[Hashable], readings: Mapping[Hashable, Interpolation]) -> Hashable:
    """The key whose edges ``detail`` follows."""
    for key in keys:
        if readings[key].mode == "bilinear":
            return key
    raise ValueError(
        f"detail follows an image's edges, but none of {list(keys)} has the mode 'bilinear'. Deform the image and its "
        "labels with one transform."
    )
