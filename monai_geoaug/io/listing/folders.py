"""Find the training scans of a folder and their labels, in the usual layouts."""

import logging
from collections.abc import Iterator
from pathlib import Path

from monai_geoaug.io import files
from monai_geoaug.io.formats import dicom
from monai_geoaug.io.listing import pairing, words

logger = logging.getLogger(__name__)

type Pair = tuple[str | list[str], str | None]
"""An image's file or files, and its label's."""

_DEPTH = 3  # Enough for train/patient/anat.


def pairs_in(folder: Path) -> list[Pair]:
    if not (pairs := _pairs_in(folder, _DEPTH)):
        raise ValueError(
            f"{folder} holds no scans for training. Expected files ending in {', '.join(files.SCAN_SUFFIXES)} or "
            "folders of DICOM slices: in it, under images/, imagesTr/ or train/, or in a folder for each patient."
        )
    return pairs


def held_out_in(folder: Path, depth: int = _DEPTH) -> Iterator[Path]:
    """The scans in sub-folders such as ``imagesTs/`` and ``labels/val/``."""
    for inner in _plain_folders(folder) if depth else []:
        if words.part(inner.name) == "held out":
            yield from filter(files.is_scan, (root / name for root, _, names in inner.walk() for name in names))
        else:
            yield from held_out_in(inner, depth - 1)


def _pairs_in(folder: Path, depth: int) -> list[Pair]:
    plain = [inner for inner in _plain_folders(folder) if words.part(inner.name) != "held out"]
    of_labels = [inner for inner in plain if words.marks(inner.name)]
    label_folder = _chosen([own for inner in of_labels if _scans_in(own := _training_part(inner))], folder, "labels")
    image_folder = _image_folder(folder, [inner for inner in plain if inner not in of_labels])
    others = [inner for inner in files.visible(folder) if inner.is_dir() and not _is_plain(inner)]
    if scans := _scans_in(image_folder or folder):
        if not label_folder:
            _mention_unread(scans, of_labels, others if image_folder else [])
        return _paired(scans, image_folder or folder, label_folder)
    inner = image_folder or _training_part(folder)
    if label_folder:
        if inner == folder:
            inner = _chosen([*filter(_scans_in, others)], folder, "images") or folder
        return _paired(_scans_in(inner), inner, label_folder)
    if not depth:
        return []
    if nested := next((path for own in of_labels for path in own.glob("*/*") if files.suffix(path)), None):
        raise ValueError(f"Cannot tell whose label {nested} is. Pass a datalist, a table or a list of dictionaries.")
    if inner != folder:
        return _pairs_in(inner, depth - 1)
    return [pair for patient in others for pair in _of_patient(patient, depth - 1)]


def _image_folder(folder: Path, plain: list[Path]) -> Path | None:
    """Any name but ``images`` and ``imagesTr`` gives way to a cohort that lies in the folder itself."""
    named = [_training_part(inner) for inner in plain if words.IMAGE & set(words.of(inner.name))]
    if named and not ({"images", "imagesTr"} & {inner.name for inner in plain}) and len(_scans_in(folder)) > 1:
        return None
    return _chosen([*filter(files.visible, named)], folder, "images")


def _of_patient(folder: Path, depth: int) -> list[Pair]:
    if len(pairs := _pairs_in(folder, depth)) > 1:
        raise ValueError(
            f"{folder} holds {len(pairs)} scans, such as {pairs[0][0]} and {pairs[1][0]}, which may be channels, "
            "visits or patients. Pass that folder, or a datalist, a table or a list of dictionaries."
        )
    return pairs


def _is_plain(folder: Path) -> bool:
    found = set(words.of(folder.name))
    return words.is_plain(folder.name) and bool(words.part(folder.name) or found & (words.IMAGE | words.LABEL))


def _is_series(folder: Path) -> bool:
    return not _is_plain(folder) and any(map(files.is_dicom, files.visible(folder)))


def _plain_folders(folder: Path) -> list[Path]:
    return [inner for inner in files.visible(folder) if _is_plain(inner) and inner.is_dir()]


def _training_part(folder: Path) -> Path:
    """The folder's ``train/``, if it has one."""
    parts = [inner for inner in _plain_folders(folder) if words.part(inner.name) == "training"]
    return _chosen([inner for inner in parts if not words.marks(inner.name)], folder, "training scans") or folder


def _chosen(candidates: list[Path], folder: Path, what: str) -> Path | None:
    """``labelsTr`` goes before ``labels``, and that before ``masks``. Any other choice would be a guess."""

    def rank(candidate: Path) -> tuple[bool, bool]:
        name = str(candidate.relative_to(folder))
        return what not in words.of(name), words.part(name) != "training"

    first, *rest = sorted(candidates, key=rank) or [folder]
    if rest and rank(rest[0]) == rank(first):
        raise ValueError(
            f"Both {first} and {rest[0]} may hold the {what}. Move one away, or pass a datalist, a table or a list."
        )
    return first if candidates else None


def _mention_unread(scans: pairing.Named, of_labels: list[Path], others: list[Path]) -> None:
    for folder in filter(files.visible, of_labels):
        logger.warning("%s is not read: its labels must lie directly in it, in a format such as NIfTI or PNG.", folder)
    for folder in others:
        if scans.keys() & {files.stem(path) for path in files.visible(folder) if files.suffix(path)}:
            logger.warning("%s is not read. If it holds the labels, name it labels.", folder)


def _paired(scans: pairing.Named, folder: Path, label_folder: Path | None) -> list[Pair]:
    labels = _scans_in(label_folder) if label_folder else {}
    images, beside = pairing.separated(scans)
    # What has a label of its own name is an image, whatever that name.
    images = {name: path for name, path in scans.items() if name in images or name in labels}
    labels = beside | labels
    for name, path in images.items():
        if name not in labels and Path(path).is_dir() and Path(path) != folder:
            inside = [own for own in files.visible(path) if files.suffix(own) and words.marks(files.stem(own))]
            labels |= {f"{name}_{files.stem(own).removeprefix(name)}": str(own) for own in inside}
    usual = bool(words.IMAGE & set(words.of(folder.resolve().name)))
    cases = pairing.with_channels(images, labels, usual_folder=usual)
    paired = pairing.labels_of(cases, labels, folder)
    return [(image, paired.get(case)) for case, image in cases.items()]


def _scans_in(folder: Path) -> pairing.Named:
    """The path of each scan in a folder, by its name."""
    found = [entry for entry in files.visible(folder) if (_is_series(entry) if entry.is_dir() else files.suffix(entry))]
    series = dicom.series_in(folder)
    # Radiographs are a series each; slices of volumes make the folder itself the scan.
    found += sorted(Path(slices[0]) for slices in series) if all(len(slices) == 1 for slices in series) else [folder]
    scans: pairing.Named = {}
    for path in found:
        if (other := scans.setdefault(files.stem(path), str(path))) != str(path):
            raise ValueError(f"{other} and {path} are two scans of one name. Move one away, or pass a list.")
    return scans
