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
from monai_geoaug.augment.augmenter import Sizes
from monai_geoaug.augment.detail import edge_key
from monai_geoaug.augment.in_plane import InPlane
from monai_geoaug.augment.sample import IMAGE_KEYS, Item, Sample
from monai_geoaug.geometry import images
from monai_geoaug.geometry.images import Image
from monai_geoaug.geometry.provenance import LabelAffine
from monai_geoaug.metatensor import prepare_image
from monai_geoaug.models.loading import ModelLike
from monai_geoaug.placement.locate import OnFailure
from monai_geoaug.placement.tie import Tie
from monai_geoaug.transforms.base import GeodesicTransform, Plan
from monai_geoaug.transforms.keys import TIE_KEY, Modes, Paddings, interpolations


class RandGeodesicDeform(GeodesicTransform):
    """The array form of ``RandGeodesicDeformd``, which explains the arguments. Pass ``mode="label"`` for labels.

    It has no ``detail``, which would move an image and its label differently under one seed.

    It takes ``model``, ``prob``, ``t_range``, ``num_targets``, ``mode``, ``padding_mode``, ``sharpen``, ``in_plane``,
    ``on_failure``, ``rotate_range``, ``scale_range``, ``translate_range``, ``spatial_size``,
    ``label_affine`` and ``device``.

    Returns:
        A call returns the deformed image, with its dtype and metadata.

    Raises:
        ValueError: an argument is out of range.
        PlacementError: from a call, if the image has lost its geometry or its channel axis, or it is unclear where a
            label lies.

    Example::

        deformed = RandGeodesicDeform(model, prob=1.0)(image)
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
        in_plane: InPlane = "auto",
        on_failure: OnFailure = "random",
        rotate_range: Range = None,
        scale_range: Range = None,
        translate_range: Range = None,
        spatial_size: Sizes = None,
        label_affine: LabelAffine = None,
        device: str | torch.device | None = None,
    ) -> None:
        ranges = rotate_range, scale_range, translate_range
        options: dict[str, Any] = {
            "t_range": t_range,
            "num_targets": num_targets,
            "spatial_size": spatial_size,
            "sharpen": sharpen,
        }
        options |= {"in_plane": in_plane, "on_failure": on_failure}
        super().__init__(model, prob, ranges, device, label_affine=label_affine, **options)
        self._mode, self._padding = interpolations(["image"], mode, padding_mode)["image"]

    def __call__(
        self,
        img: Image,
        mode: str | None = None,
        padding_mode: str | float | None = None,
        *,
        tie: Tie | Tensor | None = None,
        scan_id: Any = None,
    ) -> Tensor:
        """Deform a channel-first image. A label that was not in the model's fit needs its image's ``tie``."""
        rng, padding = self._generator(), self._padding if padding_mode is None else images.as_padding(padding_mode)
        items: dict[Hashable, Item] = {
            "image": Item(prepare_image(img, "image"), images.as_mode(mode or self._mode), padding)
        }
        if rng.random_sample() >= self.prob:
            return self._applied([self._skipped(items)])[0][0]["image"]
        sample = self.augmenter.locate(items, cache=self._cache, tie=tie, scan_id=scan_id)
        return self._applied(self._deformed([sample], rng))[0][0]["image"]

    def inverse(self, data: Tensor) -> Tensor:
        """Undo the last call on an image.

        Args:
            data: a result, or a prediction with its history.

        Returns:
            The same on the grid that it had before, less one entry of its history.

        Raises:
            RuntimeError: the last entry of a history is not this transform's, or the grid has changed since.

        Example::

            restored = transform.inverse(transform(image))
        """
        return self._undone({"the image": data})["the image"]


class RandGeodesicDeformd(GeodesicTransform, MapTransform):
    """Deform all keys with one random, fold-free geodesic of a model, in a single resampling. It is invertible.

    Args:
        keys: channel-first 2D or 3D images. Each may lie on its own grid.
        model: a model, the path of a saved one, a pretrained name, or None for ``RandomGeodesics()``.
        prob: how often a sample is deformed.
        t_range: t is uniform in it. At 0 a scan is unchanged, and at 1 it has its target's shape. None takes the
            model's default, which for a subspace is (0, 1.5), or less towards a far target.
        num_targets: how many scans' shapes are mixed into that target. None is 1 for a subspace.
            With a fixed t, use 2 or more: a single target leaves only as many shapes as there are scans.
        mode: ``"bilinear"``, ``"nearest"`` or ``"label"``, for all keys or for each. By default ``image`` and ``img``
            are bilinear, and ``label``, ``seg`` and ``mask`` are labels.
        padding_mode: ``"border"``, ``"reflection"``, ``"zeros"`` or a fill value, for all keys or for each.
        sharpen: undo the blur that interpolation gives deformed bilinear images, so that they are as
            sharp as the scans that a network will be tested on.
        detail: the strength of variation finer than the model's, in which structures swell and shrink. 1 is usual.
            It follows the edges of the first bilinear key, so all that must stay aligned goes through one transform.
        in_plane: whether each slice stays in its plane, under the affine ranges too. ``"auto"`` is so for slices that
            are at least three times as thick as their pixels, and for a single slice of a volume.
        on_failure: what becomes of a scan that does not register. ``"random"`` warns once and gives it
            ``RandomGeodesics``, and ``"raise"`` raises ``PlacementError``.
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

    Returns:
        A call returns a new dictionary. Each key keeps its dtype, and gains one entry in its history.

    Raises:
        ValueError: an argument is out of range.
        PlacementError: from a call, if the image has lost its geometry or its channel axis, or it is unclear where a
            label lies.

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
        in_plane: InPlane = "auto",
        on_failure: OnFailure = "random",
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
        self._interpolations = interpolations(self.keys, mode, padding_mode)
        options: dict[str, Any] = {
            "t_range": t_range,
            "num_targets": num_targets,
            "spatial_size": spatial_size,
            "sharpen": sharpen,
        }
        options |= {"in_plane": in_plane, "on_failure": on_failure}
        ranges = rotate_range, scale_range, translate_range
        GeodesicTransform.__init__(
            self, model, prob, ranges, device, detail=detail, label_affine=label_affine, **options
        )
        if detail:
            edge_key({key: mode != "bilinear" for key, (mode, _) in self._interpolations.items()})
        self.id_key, self.tie_key = self.model.id_key if id_key is None else id_key, tie_key

    def _given(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {key: data[key] for key in self.key_iterator(data)}

    def _items(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Item]:
        return {key: Item(prepare_image(data[key], key), *self._interpolations[key]) for key in self.key_iterator(data)}

    def _located(self, data: Mapping[Hashable, Any], items: Mapping[Hashable, Item]) -> Sample:
        spares = (key for key in IMAGE_KEYS if key not in items and isinstance(data.get(key), Image))
        spare = next((prepare_image(data[key], key) for key in spares), None)
        known = {
            "tie": data.get(self.tie_key),
            "scan_id": data.get(self.id_key),
            "group": data.get(self.model.class_key),
        }
        return self.augmenter.locate(items, spare=spare, cache=self._cache, **known)

    def _planned(self, rows: Sequence[Mapping[Hashable, Any]], rng: np.random.RandomState) -> list[Plan]:
        """Every dictionary is deformed or skipped by a draw of its own."""
        items = [self._items(row) for row in rows]
        chosen = [n for n in range(len(rows)) if rng.random_sample() < self.prob and items[n]]
        plans = dict(zip(chosen, self._deformed([self._located(rows[n], items[n]) for n in chosen], rng), strict=True))
        return [plans.get(n) or self._skipped(items[n], among_deformed=bool(chosen)) for n in range(len(rows))]

    def __call__(self, data: Mapping[Hashable, Any]) -> Any:
        return {**data, **self._applied(self._planned([data], self._generator()))[0][0]}

    def inverse(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """Undo the last call on each key.

        Args:
            data: a result, or predictions with its history.

        Returns:
            The same on the grid that it had before, less one entry of its history.

        Raises:
            RuntimeError: the last entry of a history is not this transform's, or the grid has changed since.

        Example::

            restored = transform.inverse(transform(sample))
        """
        return {**data, **self._undone(self._given(data))}


RandGeodesicDeformD = RandGeodesicDeformDict = RandGeodesicDeformd
