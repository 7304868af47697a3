"""The images of one scan that move together."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from torch import Tensor

from monai_geoaug.geometry import Grid, images
from monai_geoaug.kernels import Mode, Padding
from monai_geoaug.placement.locate import Location

IMAGE_KEYS, LABEL_KEYS = ("image", "img"), ("label", "seg", "mask")


class Item(NamedTuple):
    """One key's image, and how it is read between and beyond its voxels."""

    image: Tensor
    mode: Mode = "bilinear"
    padding: Padding = "border"

    @property
    def is_label(self) -> bool:
        return self.mode != "bilinear"


class Sample(NamedTuple):
    """A located scan: its keys, and the grid of each in the world of its location."""

    items: Mapping[Hashable, Item]
    grids: Mapping[Hashable, Grid]
    location: Location


def as_batch(items: Mapping[Hashable, Item]) -> dict[Hashable, Item]:
    """The items' voxels, as batches of one."""
    return {key: Item(images.voxels(image)[None], mode, padding) for key, (image, mode, padding) in items.items()}
