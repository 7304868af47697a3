"""Deform a collated batch."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from monai.data import MetaTensor
from torch import Tensor

from monai_geoaug import metatensor
from monai_geoaug.augment.sample import IMAGE_KEYS, Item
from monai_geoaug.geometry import images
from monai_geoaug.transforms import records
from monai_geoaug.transforms.deform import RandGeodesicDeformd


class RandGeodesicBatchd(RandGeodesicDeformd):
    """``RandGeodesicDeformd``, with the same arguments, for (batch, channels, *spatial) images as a loader gives them.

    Each item is deformed with probability ``prob``, by a draw of its own. All are warped together, on the batch's
    device or on ``device``.

    Returns:
        A call returns a new dictionary. Each key keeps its dtype, and gains one entry in its history.

    Raises:
        ValueError: a key is one volume and no batch, or the keys differ in length.
        PlacementError: as for ``RandGeodesicDeformd``.

    Example::

        augment = RandGeodesicBatchd(["image", "label"], model=model, prob=0.5, device="cuda")
        for batch in loader:
            batch = augment(batch)
    """

    def _rows(self, data: Mapping[Hashable, Any]) -> list[dict[Hashable, Any]]:
        given = self._given(data)
        for key, batch in given.items():
            if _is_one_volume(batch):
                raise ValueError(
                    f"{key!r} is one volume, not a batch. Put RandGeodesicBatchd after the loader, or use "
                    "RandGeodesicDeformd inside the dataset."
                )
        columns: dict[Hashable, Sequence[Any]] = {
            key: metatensor.split(batch, repr(key)) for key, batch in given.items()
        }
        for key in IMAGE_KEYS:
            if key not in columns and isinstance(data.get(key), Tensor):
                columns[key] = metatensor.split(data[key], repr(key))
        for key in (self.tie_key, self.id_key, self.model.class_key):
            if key in data and key not in columns:
                columns[key] = data[key].as_subclass(Tensor).cpu() if isinstance(data[key], Tensor) else data[key]
        if len({len(column) for column in columns.values()}) > 1:
            sizes = {key: len(column) for key, column in columns.items()}
            raise ValueError(f"The keys of a batch must have one length, not {sizes}. Is it a single sample?")
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)] if given else []

    def _voxels(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Tensor]:
        return {key: images.voxels(batch) for key, batch in self._given(data).items()}

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        plans = self._planned(self._rows(data), self._generator())
        batch = {key: Item(values, *self._interpolations[key]) for key, values in self._voxels(data).items()}
        return _collated(data, *self._applied(plans, batch)) if plans else dict(data)

    def inverse(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """Invert a batch, or one item of it as ``decollate_batch`` gives it.

        Args:
            data: a result, or predictions with its history.

        Returns:
            The same on the grid that it had before, less one entry of its history.

        Raises:
            RuntimeError: the last entry of a history is not this transform's, or the grid has changed since.

        Example::

            restored = transform.inverse(transform(batch))
        """
        if not any(getattr(image, "is_batch", False) for image in self._given(data).values()):
            return super().inverse(data)
        items = [self._given(item) for item in self._rows(data)]
        return _collated(data, *records.undo(items, self._voxels(data), self, self.model.fingerprint))


def _is_one_volume(image: Any) -> bool:
    """Whether this is a loaded (channels, x, y, z) image, which would pass for a batch of pictures."""
    shape = image.meta.get("spatial_shape", ()) if isinstance(image, MetaTensor) and not image.is_batch else ()
    return len(shape) == 3 and 1 not in shape and image.ndim == 4


def _collated(
    data: Mapping[Hashable, Any], items: Sequence[Mapping[Hashable, Tensor]], values: Mapping[Hashable, Tensor]
) -> dict[Hashable, Any]:
    return {
        **data,
        **{key: metatensor.collate([item[key] for item in items], values[key], data[key]) for key in values},
    }


RandGeodesicBatchD = RandGeodesicBatchDict = RandGeodesicBatchd
