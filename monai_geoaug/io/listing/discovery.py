"""Turn whatever names a cohort into a list of dictionaries. No voxel is read."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch.utils.data
from monai.data import Dataset

from monai_geoaug.geometry.images import Image
from monai_geoaug.io import files
from monai_geoaug.io.listing import datalists, folders, pairing, splits, tables
from monai_geoaug.io.listing.splits import Fold

_DESCRIPTION = "dataset.json"


def list_items(data: Any, image_key: str = "image", label_key: str = "label", *, fold: Fold = None) -> list[dict]:
    """One dictionary a scan, from a list, a folder, a datalist, a table or a MONAI dataset.

    An unlabelled scan has no ``label_key``. Data with folds needs ``fold``: the one to leave out, or ``"all"``.
    """
    items = as_items(unpack(data, image_key, label_key, fold=fold)[0], image_key, label_key)
    require(items, image_key, "image_key")
    return items


def unpack(data: Any, image_key: str, label_key: str, *, fold: Fold = None) -> tuple[list[Any], list[Callable]]:
    """The entries of ``data`` that are not held out, as given, and the transforms that datasets apply to them."""
    splits.check_fold(fold)
    entries, transforms = _unpacked(data, image_key, label_key)
    is_path = isinstance(data, files.PathLike)
    source = data if is_path else "data"
    # A list in memory keeps its length for calls that answer scan by scan.
    if is_path or fold != "all":
        kept = splits.not_marked(entries, source)
        if is_path and fold != "all" and not kept:
            raise ValueError(f"{data} marks every scan for validation or testing. Pass the training scans.")
        entries = kept or entries
    if (folder := _folder_of(data)) and (path := splits.nnunet_splits(folder)):
        return splits.of_nnunet_fold(entries, path, fold, image_key), transforms
    return splits.outside_fold(entries, fold, source), transforms


def ignore_label(data: Any) -> int | None:
    """The label that an nnU-Net dataset's ``dataset.json`` names "ignore": it marks what nobody annotated."""
    folder = _folder_of(data)
    content = datalists.read(folder / _DESCRIPTION) if folder and (folder / _DESCRIPTION).is_file() else None
    labels = content.get("labels") if isinstance(content, dict) else None
    value = labels.get("ignore") if isinstance(labels, dict) else None
    return int(value) if isinstance(value, int | str) else None


def paired_files(paths: list[str], image_key: str, label_key: str) -> list[dict]:
    """The scans among the files that a shell's ``*`` gave, each with the mask of its name, if one is among them."""
    labels: dict[str, str] = {}
    masks: set[str] = set()
    for folder, own in itertools.groupby(sorted(paths, key=os.path.dirname), os.path.dirname):
        images, beside = pairing.separated({files.stem(path): path for path in own})
        labels |= {images[name]: path for name, path in pairing.labels_of(images, beside, Path(folder)).items()}
        masks.update(beside.values())
    return [
        {image_key: path} | ({label_key: labels[path]} if path in labels else {}) for path in paths if path not in masks
    ]


def files_of(data: files.PathLike) -> Iterator[str]:
    """All that belongs to the data at a path: its lists, and its scans and labels, held out or not."""
    path, folder = Path(data).expanduser(), _folder_of(data)
    lists = [folder / _DESCRIPTION, *splits.split_files(folder)] if folder else [path]
    for own in filter(Path.is_file, lists):
        yield str(own)
        if own.suffix.lower() in (".json", *tables.SUFFIXES):
            texts = datalists.texts(datalists.read(own)) if own.suffix.lower() == ".json" else tables.cells(own)
            yield from datalists.scans_named(texts, own.parent)
    if folder:
        yield from map(str, filter(None, [splits.nnunet_splits(folder), *folders.held_out_in(folder)]))
        if _listed(folder / _DESCRIPTION):
            yield from map(str, folder.glob("*Tr/*"))
        else:
            yield from datalists.texts(folders.pairs_in(folder))


def _folder_of(data: Any) -> Path | None:
    """The folder, if the data is one or is a file that describes the one it lies in."""
    if not isinstance(data, files.PathLike):
        return None
    path = Path(data).expanduser()
    return path if path.is_dir() else path.parent if path.name == _DESCRIPTION else None


def _unpacked(data: Any, image_key: str, label_key: str) -> tuple[list[Any], list[Callable]]:
    if isinstance(data, torch.utils.data.Subset):
        entries, transforms = _unpacked(data.dataset, image_key, label_key)
        return [entries[index] for index in data.indices], transforms
    if isinstance(data, Dataset):
        entries, transforms = _unpacked(data.data, image_key, label_key)
        return entries, [*transforms, data.transform]
    if isinstance(data, files.PathLike):
        return _at_path(Path(data).expanduser(), image_key, label_key), []
    if isinstance(data, Mapping | Image | torch.utils.data.Dataset) or not isinstance(data, Iterable):
        raise TypeError(
            f"data must be a list of scans, a folder, a datalist file or a monai.data.Dataset, not "
            f"{type(data).__name__}. Pass a list such as [{{{image_key!r}: path, {label_key!r}: path}}, ...]."
        )
    return list(data), []


def as_items(entries: list[Any], image_key: str, label_key: str) -> list[dict]:
    if not entries:
        raise ValueError("data is empty: it holds no scans. Check the list, or the pattern that made it.")
    items = [dict(entry) if isinstance(entry, Mapping) else {image_key: entry} for entry in entries]
    for item in items:
        label = item.get(label_key)
        # An empty cell of a table is read as NaN.
        is_nan = isinstance(label, float) and math.isnan(label)
        if label is None or is_nan or (isinstance(label, str | list) and not label):
            item.pop(label_key, None)
    return items


def require(items: list[dict], key: str, argument: str) -> None:
    for index, item in enumerate(items):
        if item.get(key) is None:
            raise ValueError(f"data[{index}] has no {key!r}; its keys are {list(item)}. Check {argument}.")


def _listed(path: Path) -> list[Any]:
    return datalists.section(datalists.read(path), "training") if path.is_file() else []


def _at_path(path: Path, image_key: str, label_key: str) -> list[Any]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Pass a folder of scans, a datalist, a table or a list.")
    folder, keys = _folder_of(path), (image_key, label_key)
    if path.is_file() and path.suffix.lower() in tables.SUFFIXES:
        if not (rows := tables.entries_in(path, *keys)):
            raise ValueError(f"{path} lists no scans. Put a scan's paths in each row below the header.")
        return [datalists.located(row, path.parent, keys) for row in rows]
    if path.is_file() and path.suffix.lower() != ".json":
        return [str(path)]
    datalist = folder / _DESCRIPTION if folder else path
    if entries := _listed(datalist):
        items = [datalists.located(item, datalist.parent, keys) for item in as_items(entries, *keys)]
        items = _with_channel_numbers(items, datalist.parent, *keys)
    elif folder:
        items = splits.not_named(_in_folder(folder, *keys), folder, image_key)
    else:
        raise ValueError(f'{path} lists no scans. A datalist is a list, or has one under "training".')
    if datalist.is_file():
        items = splits.not_listed(items, datalists.read(datalist), datalist, image_key)
    return splits.for_training(items, folder, image_key) if folder else items


def _in_folder(folder: Path, image_key: str, label_key: str) -> list[dict]:
    return [{image_key: image} | ({label_key: label} if label else {}) for image, label in folders.pairs_in(folder)]


def _with_channel_numbers(items: list[dict], folder: Path, image_key: str, label_key: str) -> list[dict]:
    """nnU-Net lists ``case`` for the files ``case_0000``, ``case_0001``. A scan that is missing stays as listed."""

    def is_missing(value: Any) -> bool:
        return isinstance(value, str) and files.names_file(value) and not os.path.exists(value)

    if not ((folder / "imagesTr").is_dir() and any(is_missing(item.get(image_key)) for item in items)):
        return items
    cases = {}
    for found in _in_folder(folder, image_key, label_key):
        first = files.first_path(found[image_key])
        cases[files.stem(first)] = found
        if files.stem(first).endswith("_0000"):
            cases.setdefault(splits.case_of(first), found)
    for item in items:
        if is_missing(item.get(image_key)):
            found = cases.get(files.stem(item[image_key]), {})
            item |= {key: path for key, path in found.items() if key not in item or is_missing(item[key])}
    return items
