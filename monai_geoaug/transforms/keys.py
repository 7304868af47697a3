"""What each key of a dictionary is."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from monai.utils import issequenceiterable

from monai_geoaug.augment.sample import IMAGE_KEYS, LABEL_KEYS
from monai_geoaug.geometry import images
from monai_geoaug.kernels import Mode, Padding

TIE_KEY = "geodesic_tie"

type Modes = str | Sequence[str | None] | Mapping[Hashable, str] | None
type Paddings = str | float | Sequence[str | float] | Mapping[Hashable, str | float]


def _per_key(name: str, given: Any, keys: Sequence[Hashable], default: Any) -> list[Any]:
    if isinstance(given, Mapping):
        if unknown := [key for key in given if key not in keys]:
            raise ValueError(f"{name} names {unknown}, which are not among the keys {list(keys)}.")
        return [given.get(key, default) for key in keys]
    values = list(given) if issequenceiterable(given) else [given] * len(keys)
    if len(values) != len(keys):
        raise ValueError(f"{name} needs one value, or one for each of the keys {list(keys)}, not {given!r}.")
    return values


def interpolations(
    keys: Sequence[Hashable], mode: Modes, padding_mode: Paddings
) -> dict[Hashable, tuple[Mode, Padding]]:
    result = {}
    modes, paddings = _per_key("mode", mode, keys, None), _per_key("padding_mode", padding_mode, keys, "border")
    for key, given, padding in zip(keys, modes, paddings, strict=True):
        if given is None and key not in IMAGE_KEYS + LABEL_KEYS:
            raise ValueError(
                f"It is unclear whether {key!r} holds intensities or labels. Pass mode=, with 'bilinear' or 'label' "
                "for each key."
            )
        name = ("bilinear" if key in IMAGE_KEYS else "label") if given is None else given
        result[key] = images.as_mode(name), images.as_padding(padding)
    return result
