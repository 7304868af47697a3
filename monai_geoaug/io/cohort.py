"""The scans of a fit, read one at a time."""

import numbers
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from monai_geoaug.geometry.images import Image
from monai_geoaug.io import discovery, files
from monai_geoaug.io.fingerprints import group_name, identify, identify_source
from monai_geoaug.io.headers import check_exists
from monai_geoaug.io.preprocessing import Preprocessing
from monai_geoaug.io.scan import Scan, labelled, realised, scan_of
from monai_geoaug.io.splits import Fold


class Cohort:
    """A lazy sequence of ``Scan``s. It holds no voxels of its own: indexing reads the files each time.

    Args:
        data: a list of dictionaries, paths or channel-first images; a folder; a datalist file; or a MONAI dataset.
        transform: deterministic preprocessing, with or without ``LoadImaged``. It replaces a dataset's own.
        image_key: where a dictionary has its image.
        label_key: where a dictionary has its segmentation, if it has one.
        id_key: where every dictionary has a value that tells it from the others.
        class_key: where every dictionary has its class. It may be ``label_key``.
        fold: the fold to hold out, or ``"all"``. Data with folds needs it.
        labels: whether scans get their segmentations. If not, one is read only for a transform that lists its key.
    """

    def __init__(
        self,
        data: Any,
        *,
        transform: Any = None,
        image_key: str = "image",
        label_key: str = "label",
        id_key: str | None = None,
        class_key: str | None = None,
        fold: Fold = None,
        labels: bool = True,
    ) -> None:
        entries, own = discovery.unpack(data, image_key, label_key, fold=fold)
        self._items = discovery.as_items(entries, image_key, label_key)
        self._image_key, self._label_key, self._labels = image_key, label_key, labels
        self._preprocess = Preprocessing(
            own if transform is None else [transform],
            (image_key, label_key),
            of_dataset=transform is None,
            given_dicts=isinstance(entries[0], Mapping),
            labels=labels,
        )
        # A dictionary transform may assemble the image from other keys.
        if not (self._preprocess.steps and self._preprocess.on_dicts):
            discovery.require(self._items, image_key, "image_key")
        self._ids, self._groups = self._names_under(id_key, "id_key"), self._names_under(class_key, "class_key")
        first: dict[str | None, int] = {}
        for index, (item, scan_id) in enumerate(zip(self._items, self._ids, strict=True)):
            if scan_id is not None and first.setdefault(scan_id, index) != index:
                raise ValueError(
                    f"{self.name(first[scan_id])} and {self.name(index)} have the same {id_key!r}, {scan_id!r}. "
                    "id_key must be unique to each scan."
                )
            is_class = _is_class(item.get(label_key))
            if class_key == label_key or (is_class and not labels):
                item.pop(label_key, None)
            elif is_class:
                raise ValueError(
                    f"The {label_key!r} of {self.name(index)} is {item[label_key]!r}: a class, not a segmentation. "
                    f"Pass class_key={label_key!r} to deform each scan within its class."
                )
            for path in self._paths(index, image_key) + (self._paths(index, label_key) if labels else []):
                check_exists(path)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Scan]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Scan:
        name = self.name(index)
        item = self._preprocess(self._items[index], name)
        image = realised(item[self._image_key], name)
        scan = scan_of(image, name)
        if self._labels and self._label_key in item:
            label_name = next(iter(self._paths(index, self._label_key)), f"the label of {name}")
            scan = labelled(scan, realised(item[self._label_key], label_name), label_name)
        identities = self._given_identities(index)
        if not self._paths(index, self._image_key):
            # With no file to go by, a pipeline shows the voxels as preprocessing leaves them.
            identities = tuple(dict.fromkeys((*identities, *identify(image))))
        return replace(scan, identities=identities, group=self._groups[index])

    def name(self, index: int) -> str:
        """What messages call the scan: its path as typed, or its place in ``data``."""
        return next(iter(self._paths(index, self._image_key)), f"data[{index}]")

    @property
    def preprocessed(self) -> bool:
        """Whether a transform stands between the data and the scans."""
        return bool(self._preprocess.steps)

    def in_memory(self, index: int) -> bool:
        return isinstance(self._items[index].get(self._image_key), Image)

    def label_identity(self, index: int) -> str | None:
        """The fingerprint of the scan's label file, if it has one."""
        return next(identify_source(next(iter(self._paths(index, self._label_key)), None)), None)

    def group(self, index: int) -> str | None:
        return self._groups[index]

    def identities(self, index: int) -> tuple[str, ...]:
        """The scan's fingerprints. Only a preprocessed image that has no file must be loaded for them."""
        if self._preprocess.steps and not self._paths(index, self._image_key):
            return self[index].identities
        return self._given_identities(index)

    def _given_identities(self, index: int) -> tuple[str, ...]:
        image = self._items[index].get(self._image_key)
        if isinstance(image, Image):
            return tuple(identify(realised(image, self.name(index)), self._ids[index]))
        return tuple(identify_source(next(iter(files.paths_in(image)), None), self._ids[index]))

    def _paths(self, index: int, key: str) -> list[str]:
        return files.paths_in(self._items[index].get(key))

    def _names_under(self, key: str | None, argument: str) -> list[str | None]:
        if key is None:
            return [None] * len(self)
        discovery.require(self._items, key, argument)
        return [group_name(item[key]) for item in self._items]


def _is_class(label: Any) -> bool:
    if isinstance(label, str):
        return not files.names_file(label)
    if isinstance(label, list | tuple):
        return all(map(_is_class, label))
    return label.ndim <= 1 if isinstance(label, Image) else isinstance(label, numbers.Number | np.generic)
