"""Turn whatever names a cohort into a list of dictionaries. No voxel is read."""

import json
import logging
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch.utils.data
from monai.data import Dataset

from monai_geoaug.geometry.images import Image
from monai_geoaug.io import dicom, files, splits
from monai_geoaug.io.splits import Fold

logger = logging.getLogger(__name__)

_LAYOUTS = (("imagesTr", "labelsTr"), ("images", "labels"))
_CHANNEL = re.compile(r"(.+)_(\d{4})")


def list_items(data: Any, image_key: str = "image", label_key: str = "label", *, fold: Fold = None) -> list[dict]:
    """One dictionary a scan, from a list, a folder, a datalist file or a MONAI dataset.

    An unlabelled scan has no ``label_key``. Data with folds needs ``fold``: the one to leave out, or ``"all"``.
    """
    items = as_items(unpack(data, image_key, label_key, fold=fold)[0], image_key, label_key)
    require(items, image_key, "image_key")
    return items


def unpack(data: Any, image_key: str, label_key: str, *, fold: Fold = None) -> tuple[list[Any], list[Callable]]:
    """The entries of ``data`` that are not held out, as given, and the transforms that datasets apply to them."""
    splits.check_fold(fold)
    entries, transforms = _unpacked(data, image_key, label_key)
    if (description := _description(data)) and (path := splits.nnunet_splits(description.parent)):
        folds = _json(path)
        splits.check_choice(fold, range(len(folds)), path)
        if fold != "all":
            entries = [entry for entry in entries if splits.case_of(entry[image_key]) in folds[fold or 0]["train"]]
        return entries, transforms
    return splits.outside_fold(entries, fold, data if isinstance(data, files.PathLike) else "data"), transforms


def ignore_label(data: Any) -> int | None:
    """The label that an nnU-Net dataset's ``dataset.json`` names "ignore": it marks what nobody annotated."""
    content = _json(path) if (path := _description(data)) else None
    labels = content.get("labels") if isinstance(content, dict) else None
    value = labels.get("ignore") if isinstance(labels, dict) else None
    return int(value) if isinstance(value, int | str) else None


def _description(data: Any) -> Path | None:
    if not isinstance(data, files.PathLike):
        return None
    path = Path(data).expanduser()
    path = path / "dataset.json" if path.is_dir() else path
    return path if path.name == "dataset.json" and path.is_file() else None


def _json(path: Path) -> Any:
    with files.reading(path):
        return json.loads(path.read_bytes())  # From bytes, json skips a byte-order mark.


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
        if (
            label is None
            or (isinstance(label, str | list) and not label)
            or (isinstance(label, float) and math.isnan(label))
        ):
            item.pop(label_key, None)
    return items


def require(items: list[dict], key: str, argument: str) -> None:
    for index, item in enumerate(items):
        if item.get(key) is None:
            raise ValueError(f"data[{index}] has no {key!r}; its keys are {list(item)}. Check {argument}.")


def names_file(text: str) -> bool:
    """Whether a label given as text is a path, rather than a class such as "benign"."""
    return bool(re.search(r"[/\\]|\.[A-Za-z]\w*$", text)) or os.path.exists(text)


def _at_path(path: Path, image_key: str, label_key: str) -> list[Any]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Pass a folder of scans, a datalist file or a list.")
    if path.is_file() and path.suffix.lower() != ".json":
        return [str(path)]
    folder, datalist = (path, path / "dataset.json") if path.is_dir() else (path.parent, path)
    entries = _in_datalist(datalist, image_key, label_key) if datalist.is_file() else []
    if datalist.name == "dataset.json":
        # nnU-Net's has no list, or one whose paths leave out the channel's number.
        listed = files.paths_in(entries[0].get(image_key)) if entries else []
        if not entries or ((folder / "imagesTr").is_dir() and not all(map(os.path.exists, listed))):
            return _in_folder(folder, image_key, label_key)
    if not entries:
        raise ValueError(f'{path} lists no scans. A datalist is a list, or has one under "training".')
    return entries


def _in_datalist(path: Path, image_key: str, label_key: str) -> list[dict]:
    content = _json(path)
    entries = content.get("training", content.get("train")) if isinstance(content, dict) else content
    if not (entries and isinstance(entries, list)):
        return []

    def locate(value: Any) -> Any:
        if isinstance(value, list):
            return [locate(member) for member in value]
        if not (isinstance(value, str) and (names_file(value) or (path.parent / value).exists())):
            return value
        typed = os.path.expanduser(value.replace("\\", "/"))
        beside = path.parent / typed
        return typed if os.path.exists(typed) and not beside.exists() else str(beside)

    return [
        {key: locate(value) if key in (image_key, label_key) else value for key, value in item.items()}
        for item in as_items(entries, image_key, label_key)
    ]


def _in_folder(folder: Path, image_key: str, label_key: str) -> list[dict]:
    layout = next((names for names in _LAYOUTS if (folder / names[0]).is_dir()), None)
    image_folder = folder / layout[0] if layout else folder
    images = _scans_in(image_folder)
    if not images:
        raise ValueError(
            f"{image_folder} holds no scans. Expected files ending in {', '.join(files.SCAN_SUFFIXES)}, folders of "
            "DICOM slices, or such scans under images/ or imagesTr/."
        )
    labels = _scans_in(folder / layout[1]) if layout and (folder / layout[1]).is_dir() else {}
    cases = _by_case(images, labels, image_folder)
    if strays := [path for case, path in labels.items() if case not in cases]:
        message = f"{len(strays)} label(s), such as {strays[0]}, have no image of the same name in {image_folder}."
        if len(strays) == len(labels):
            raise ValueError(f"{message} Rename them, or pass a list of dictionaries that pairs them.")
        logger.warning("%s They are left out.", message)
    return [{image_key: image} | ({label_key: labels[case]} if case in labels else {}) for case, image in cases.items()]


def _scans_in(folder: Path) -> dict[str, str]:
    """The path of each scan in a folder, by its name."""
    found = [
        entry
        for entry in files.visible(folder)
        if (any(map(files.is_dicom, files.visible(entry))) if entry.is_dir() else files.suffix(entry))
    ]
    series = dicom.series_in(folder)
    # Radiographs are a series each; slices of volumes make the folder itself the scan.
    found += sorted(Path(slices[0]) for slices in series) if all(len(slices) == 1 for slices in series) else [folder]
    scans: dict[str, str] = {}
    for path in found:
        if (other := scans.setdefault(files.stem(path), str(path))) != str(path):
            raise ValueError(f"{other} and {path} are two scans of one name. Move one away, or pass a list.")
    return scans


def _by_case(images: dict[str, str], labels: dict[str, str], folder: Path) -> Mapping[str, str | list[str]]:
    """Gather nnU-Net's ``case_0000``, ``case_0001`` into channels, unless those numbers count the cases."""
    cases: dict[str, dict[int, str]] = {}
    for name, path in images.items():
        if not (match := _CHANNEL.fullmatch(name)) or name in labels:
            return images
        cases.setdefault(match[1], {})[int(match[2])] = path
    expected = list(range(max(map(len, cases.values()))))
    incomplete = [case for case, channels in cases.items() if list(channels) != expected]
    if not (cases.keys() & labels.keys()) and (incomplete or len(cases) < 2 or not folder.name.startswith("images")):
        return images
    if incomplete:
        raise ValueError(
            f"{folder / incomplete[0]} has the channels {list(cases[incomplete[0]])}, where {expected} are expected. "
            "Add the missing files, or move this case away."
        )
    return {case: list(channels.values()) if len(expected) > 1 else channels[0] for case, channels in cases.items()}
