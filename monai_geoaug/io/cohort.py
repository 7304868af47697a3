"""The scans of a fit, read one at a time."""

import numbers
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from monai_geoaug.geometry.images import Image, file_name
from monai_geoaug.geometry.provenance import LabelAffine, check_label_affine
from monai_geoaug.io import files
from monai_geoaug.io.fingerprints import group_name, of_id, of_path
from monai_geoaug.io.identity import recorded_fingerprints
from monai_geoaug.io.listing import discovery
from monai_geoaug.io.listing.splits import Fold
from monai_geoaug.io.preprocessing import Preprocessing
from monai_geoaug.io.scan import Scan, as_scan, load_image


class Cohort:
    """A lazy sequence of ``Scan``s. It holds no voxels of its own: indexing reads the files each time.

    Args:
        data: a list of dictionaries, paths or channel-first images; a folder; a datalist file; or a MONAI dataset.
        transform: deterministic preprocessing, with or without ``LoadImaged``. It replaces a dataset's own.
        image_key: where a dictionary has its image.
        label_key: where a dictionary has its segmentation, if it has one.
        mask_key: where a dictionary has a mask of what to compare, if it has one. One at least must.
        id_key: where every dictionary has a value that tells it from the others.
        class_key: where every dictionary has its class. It may be ``label_key``.
        fold: the fold to hold out, or ``"all"``. Data with folds needs it.
        label_affine: where a label lies that has its image's shape and another header.
        labels: whether scans get their segmentations. If not, one is read only for a transform that lists its key.

    Attributes:
        ids: each scan's id, or None.
        groups: each scan's class, as ``group_name`` writes it, or None.
        preprocessed: whether a transform stands between the data and the scans.
    """

    def __init__(
        self,
        data: Any,
        *,
        transform: Any = None,
        image_key: str = "image",
        label_key: str = "label",
        mask_key: str | None = None,
        id_key: str | None = None,
        class_key: str | None = None,
        fold: Fold = None,
        label_affine: LabelAffine = None,
        labels: bool = True,
    ) -> None:
        check_label_affine(label_affine)
        self._label_affine, self.ignore_label = label_affine, discovery.ignore_label(data)
        entries, own = discovery.unpack(data, image_key, label_key, fold=fold)
        self._items = discovery.as_items(entries, image_key, label_key)
        self._image_key, self._label_key, self._labels = image_key, label_key, labels
        self._mask_key = mask_key
        if labels and mask_key is not None and not any(mask_key in item for item in self._items):
            discovery.require(self._items, mask_key, "mask_key")
        self._preprocess = Preprocessing(
            own if transform is None else [transform],
            (image_key, label_key, mask_key),
            of_dataset=transform is None,
            given_dicts=isinstance(entries[0], Mapping),
            labels=labels,
        )
        self.preprocessed = bool(self._preprocess.steps)
        # A dictionary transform may assemble the image from other keys.
        if not (self.preprocessed and self._preprocess.on_dicts):
            discovery.require(self._items, image_key, "image_key")
        self.ids, self.groups = self._names_under(id_key, "id_key"), self._names_under(class_key, "class_key")
        first: dict[str | None, int] = {}
        for index, (item, scan_id) in enumerate(zip(self._items, self.ids, strict=True)):
            if scan_id is not None and first.setdefault(scan_id, index) != index:
                raise ValueError(
                    f"{self.name(first[scan_id])} and {self.name(index)} have the same {id_key!r}, {scan_id!r}. "
                    "id_key must be unique to each scan."
                )
            if class_key == label_key or (is_class(item.get(label_key)) and not labels):
                item.pop(label_key, None)
            elif is_class(item.get(label_key)):
                raise ValueError(
                    f"The {label_key!r} of {self.name(index)} is {item[label_key]!r}: a class, not a segmentation. "
                    f"Pass class_key={label_key!r} to deform each scan within its class."
                )
            for path in files.paths_in(item.get(image_key)) + files.paths_in(item.get(label_key) if labels else None):
                files.check_exists(path)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Scan]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Scan:
        item = self._preprocess(self._items[index], self.name(index))
        label = item.get(self._label_key) if self._labels else None
        scan = as_scan(item[self._image_key], self.name(index), label, self._label_affine)
        mask = item.get(self._mask_key)
        return replace(
            scan, mask=mask, label_affine=self._label_affine, scan_id=self.ids[index], group=self.groups[index]
        )

    def name(self, index: int) -> str:
        """What messages call the scan: its path as typed, or its place in ``data``."""
        return files.first_path(self._items[index].get(self._image_key), f"data[{index}]")

    def in_memory(self, index: int) -> bool:
        return isinstance(self._items[index].get(self._image_key), Image)

    def given(self, index: int) -> Image | None:
        """The image of a scan that was given in memory, before any preprocessing."""
        return load_image(self._items[index][self._image_key], self.name(index)) if self.in_memory(index) else None

    def image(self, index: int) -> Image:
        """The scan's image after preprocessing, unchecked."""
        return load_image(self._preprocess(self._items[index], self.name(index))[self._image_key], self.name(index))

    def file_fingerprint(self, index: int, *, label: bool = False) -> str | None:
        """That of the scan's file or of its label's, if it has one. No voxel is read."""
        return of_path(files.first_path(self._items[index].get(self._label_key if label else self._image_key)))

    def fingerprints(self, index: int, scan: Scan) -> list[str]:
        """All by which a model is to recognise ``scan``, which is ``self[index]``."""
        path = files.first_path(self._items[index].get(self._image_key), file_name(scan.source))
        by_id = [] if scan.scan_id is None else [of_id(scan.scan_id)]
        return by_id + recorded_fingerprints(self.given(index), path, scan.source)

    def _names_under(self, key: str | None, argument: str) -> list[str | None]:
        if key is None:
            return [None] * len(self)
        discovery.require(self._items, key, argument)
        return [group_name(item[key]) for item in self._items]


def is_class(label: Any) -> bool:
    """Whether a label is the class of its whole scan, rather than a segmentation."""
    if isinstance(label, str):
        return not files.names_file(label)
    if isinstance(label, list | tuple):
        return all(map(is_class, label))
    return label.ndim <= 1 if isinstance(label, Image) else isinstance(label, numbers.Number | np.generic)
