"""Deform one scan at a time."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.transforms import MapTransform
from monai.utils import TransformBackends
from torch import Tensor

from monai_geoaug.augment.affine_ranges import Range
from monai_geoaug.geometry.images import Image
from monai_geoaug.geometry.provenance import LabelAffine
from monai_geoaug.models.loading import ModelLike
from monai_geoaug.placement.tie import Tie
from monai_geoaug.transforms.base import Draw, GeodesicTransform, Sample, Sizes
from monai_geoaug.transforms.keys import IMAGE_KEYS, TIE_KEY, Modes, Paddings, edge_key, readings


class RandGeodesicDeform(GeodesicTransform):
    """The array form of ``RandGeodesicDeformd``, which explains the arguments. Pass ``mode="label"`` for labels.

    It has no ``detail``, which would move an image and its label differently under one seed.
    """

    backend = [TransformBackends.TORCH]  # noqa: RUF012

    def __init__(
        self,
        model: ModelLike = None,
        prob: float = 0.1,
        *,
        t_range: Sequence[float] | None = None,
        num_targets: int | None = None,
        mode: str | None = None,
        padding_mode: str | float = "border",
        sharpen: bool = False,
        rotate_range: Range = None,
        scale_range: Range = None,
        translate_range: Range = None,
        spatial_size: Sizes = None,
        device: str | torch.device | None = None,
    ) -> None:
        ranges = rotate_range, scale_range, translate_range
        super().__init__(model, prob, t_range, num_targets, ranges, spatial_size, device, sharpen)
        self._readings = readings(["image"], mode, padding_mode)

    def __call__(
        self,
        img: Image,
        mode: str | None = None,
        padding_mode: str | float | None = None,
        *,
        tie: Tie | Tensor | None = None,
        scan_id: Any = None,
    ) -> Tensor:
        """Deform a channel-first image. One that was not in the model's fit needs its ``tie=model.tie(img)``."""
        given: dict[Hashable, Any] = {"image": img}
        rng, reading = self._generator(), self._readings
        if mode is not None or padding_mode is not None:
            own = reading["image"]
            reading = readings(["image"], mode or own.mode, own.padding if padding_mode is None else padding_mode)
        if rng.random_sample() >= self.prob:
            return self._applied([self._skipped(given)], reading)[0][0]["image"]
        return self._applied(self._drawn([self._sample(given, reading, tie, scan_id)], reading, rng), reading)[0][0][
            "image"
        ]

    def inverse(self, data: Tensor) -> Tensor:
        return self._undone({"the image": data})["the image"]


class RandGeodesicDeformd(GeodesicTransform, MapTransform):
    """Deform all keys with one random, fold-free geodesic of a model, in a single resampling. It is invertible.

    Args:
        keys: channel-first 2D or 3D images. Each may lie on its own grid.
        model: a model, the path of a saved one, a pretrained name, or None for ``RandomGeodesics()``.
        prob: how often a sample is deformed.
        t_range: t is uniform in it. At 0 a scan is unchanged, and at 1 it has its target's shape. None takes the
            model's default, which for a subspace is (0, 1.5).
        num_targets: how many scans' shapes are mixed into that target. None is 1 for a subspace.
            With a fixed t, use 2 or more: a single target leaves only as many shapes as there are scans.
        mode: ``"bilinear"``, ``"nearest"`` or ``"label"``, for all keys or for each. By default ``image`` and ``img``
            are bilinear, and ``label``, ``seg`` and ``mask`` are labels.
        padding_mode: ``"border"``, ``"reflection"``, ``"zeros"`` or a fill value, for all keys or for each.
        sharpen: undo the blur that interpolation gives deformed bilinear images, so that they are as
            sharp as the scans that a network will be tested on.
        detail: the strength of variation finer than the model's, in which structures swell and shrink. 1 is usual.
            It follows the edges of the first bilinear key, so all that must stay aligned goes through one transform.
        rotate_range: radians about the world's x, y and z axes. An entry ``f`` is uniform in ``(-f, f)``, a pair is
            its own bounds, and a single number is for the first axis alone, as for ``Rand3DElasticd``.
        scale_range: likewise, added to 1: at 0.1 the anatomy grows by a tenth.
        translate_range: likewise, in mm towards right, anterior and superior.
        spatial_size: the output's shape, about the input's centre and with its voxel size, whether deformed or not.
        label_affine: for a label with its image's shape and another header: ``"image"`` if it lies on the image voxel
            for voxel, or ``"own"`` if its header is right. Without it, such a label is an error.
        id_key: where a sample has its id. By default, the one that the model was fitted with.
        tie_key: where ``GeodesicAlignd`` left the sample's tie, if it did.
        device: where to move the images to warp them.
        allow_missing_keys: deform whichever keys are present.

    Example::

        keys = ["image", "label"]
        Compose([LoadImaged(keys), EnsureChannelFirstd(keys), RandGeodesicDeformd(keys, model=model, prob=0.5)])
    """

    backend = [TransformBackends.TORCH]  # noqa: RUF012

    def __init__(
        self,
        keys: KeysCollection,
        model: ModelLike = None,
        prob: float = 0.1,
        *,
        t_range: Sequence[float] | None = None,
        num_targets: int | None = None,
        mode: Modes = None,
        padding_mode: Paddings = "border",
        sharpen: bool = False,
        detail: float = 0.0,
        rotate_range: Range = None,
        scale_range: Range = None,
        translate_range: Range = None,
        spatial_size: Sizes = None,
        label_affine: LabelAffine = None,
        id_key: Hashable | None = None,
        tie_key: Hashable = TIE_KEY,
        device: str | torch.device | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys)
        self._readings = readings(self.keys, mode, padding_mode)
        ranges = rotate_range, scale_range, translate_range
        GeodesicTransform.__init__(
            self, model, prob, t_range, num_targets, ranges, spatial_size, device, sharpen, detail, label_affine
        )
        if detail:
            edge_key(self.keys, self._readings)
        self.id_key, self.tie_key = self.model.id_key if id_key is None else id_key, tie_key

    def _given(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {key: data[key] for key in self.key_iterator(data)}

    def _sample_of(self, data: Mapping[Hashable, Any]) -> Sample:
        spare = next((data[key] for key in IMAGE_KEYS if key in data), None)
        return self._sample(self._given(data), self._readings, data.get(self.tie_key), data.get(self.id_key), spare)

    def _each(self, items: Sequence[Mapping[Hashable, Any]], rng: np.random.RandomState) -> list[Draw]:
        """Every item is deformed or skipped by a draw of its own."""
        given = [self._given(item) for item in items]
        chosen = [n for n in range(len(items)) if rng.random_sample() < self.prob and given[n]]
        drawn = dict(
            zip(chosen, self._drawn([self._sample_of(items[n]) for n in chosen], self._readings, rng), strict=True)
        )
        return [drawn.get(n) or self._skipped(given[n], alone=not chosen) for n in range(len(items))]

    def __call__(self, data: Mapping[Hashable, Any]) -> Any:
        return {**data, **self._applied(self._each([data], self._generator()), self._readings)[0][0]}

    def inverse(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {**data, **self._undone(self._given(data))}


RandGeodesicDeformD = RandGeodesicDeformDict = RandGeodesicDeformd
