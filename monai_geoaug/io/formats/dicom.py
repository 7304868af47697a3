"""Find the slices of a DICOM series, make sure that all of them are there, and tell them from frames in time."""

import io
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from monai.data.utils import orientation_ras_lps
lazy import pydicom

from monai_geoaug.geometry.grid import homogeneous
from monai_geoaug.io import files
from monai_geoaug.io.formats import sitk

_STORAGE_CLASS = re.compile(rb"1\.2\.840\.10008\.5\.1\.4\.1\.1[.\d]+")
_GDCM = "GDCMImageIO"  # Named, or ITK would ask each of its readers about each slice.
_META_BYTES = 256
_LISTING: list[Any] = ["SeriesInstanceUID", "Rows"]
_UNDEFINED, _PADDING = 0xFFFFFFFF, 0xFFFCFFFC
_UNEVENNESS = 0.1  # Of the usual gap: far above the rounding of positions, far below one missing slice.
_SLICE_POINTERS = {0x3004000C, 0x00540080, 0x00182005}  # The offsets of a dose, and the slices of NM and of captures.


class Slice(NamedTuple):
    path: str
    size: tuple[int, ...]
    affine: np.ndarray
    is_localiser: bool


def header(path: files.PathLike) -> pydicom.Dataset:
    """Raise if an element is longer than the file: GDCM would allocate for it, and from memory pydicom does not."""
    data = pydicom.dcmread(io.BytesIO(Path(path).read_bytes()), force=True)
    for element in data.elements():
        stated = element.length if isinstance(element, pydicom.dataelem.RawDataElement) else 0
        if stated not in (0, _UNDEFINED) and len(element.value or b"") < stated and element.tag != _PADDING:
            raise ValueError(f"{Path(path).name} is truncated or damaged")
    return data


def series_in(folder: files.PathLike) -> list[list[str]]:
    """The image files of each series in a folder. GDCM's own search would allocate whatever a damaged one claims."""
    series: dict[str, list[str]] = {}
    for path in map(str, filter(files.is_dicom, files.visible(folder))):
        # A damaged file is named when its series is read.
        with suppress(Exception):
            data = pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=_LISTING)
            if "Rows" in data:
                series.setdefault(str(data.get("SeriesInstanceUID")), []).append(path)
    return list(series.values())


def checked_slices(folder: str) -> tuple[list[Slice], list[Slice]]:
    """The slices of a folder's one series in order of position, and the localisers that are filed among them."""
    found = defaultdict(list)
    for path in map(str, filter(files.is_dicom, files.visible(folder))):
        if "Rows" in (data := header(path)):
            read, is_localiser = sitk.header(path, _GDCM), "LOCALIZER" in str(data.get("ImageType"))
            found[data.get("SeriesInstanceUID")].append(Slice(path, read.GetSize(), sitk.affine_of(read), is_localiser))
    series = list(found.values())
    listed = {Path(each.path).name for own in series for each in own}
    series = [own for own in series if not all(each.is_localiser for each in own)] or series
    if len(series) != 1:
        raise ValueError(f"it holds {len(series)} readable DICOM series, and a scan's folder must hold exactly one")
    _check_none_skipped(folder, listed, series[0][-1].path)
    slices = [each for each in series[0] if not each.is_localiser] or series[0]
    localisers = [each for each in series[0] if each.is_localiser and not slices[0].is_localiser]
    first = slices[0]
    for each in slices[1:]:
        if each.size[2] > 1:
            raise ValueError(f"{Path(each.path).name} has {each.size[2]} frames. Pass each such file as a scan")
        if each.size != first.size or not np.allclose(each.affine[:3, :2], first.affine[:3, :2], atol=1e-2):
            raise ValueError(
                f"{Path(first.path).name} and {Path(each.path).name} differ in orientation, size or pixel spacing, as "
                "a localiser does from the slices"
            )
    slices.sort(key=lambda each: each.affine[:3, 3] @ np.cross(*first.affine[:3, :2].T))
    _check_even(np.array([each.affine[:3, 3] for each in slices]), [Path(each.path).name for each in slices])
    return slices, localisers


def _check_even(positions: np.ndarray, names: Sequence[str]) -> None:
    """Readers turn a missing slice into a wrong spacing, so it is an error."""
    steps = np.diff(positions, axis=0)
    if not len(steps):
        return
    gaps = np.linalg.norm(steps, axis=1)
    if gaps[least := int(gaps.argmin())] < 1e-3:
        raise ValueError(
            f"{names[least]} and {names[least + 1]} lie at one position, so they are repeated slices, "
            "or frames in time, echoes or phases. Keep one of each, or convert the series to NIfTI"
        )
    usual = np.argsort(gaps)[(len(gaps) - 1) // 2]
    errors = np.linalg.norm(steps - steps[usual], axis=1)
    if errors[worst := int(errors.argmax())] >= _UNEVENNESS * gaps[usual]:
        raise ValueError(
            f"the DICOM series has missing, repeated or unevenly spaced slices: {names[worst]} and {names[worst + 1]} "
            f"are {gaps[worst]:.4g} mm apart, where the usual gap is {gaps[usual]:.4g} mm"
        )


def _check_none_skipped(folder: str, listed: set[str], example: str) -> None:
    """A slice that cannot be parsed is not listed, which leaves no gap at either end of the series."""
    kind = _STORAGE_CLASS.search(files.head(example, _META_BYTES))
    for path in files.parts(folder):
        if path.name not in listed:
            start = files.head(path, _META_BYTES)
            # Reports and structure sets often lie beside the slices, and state another class.
            if not start.strip(b"\0") or (kind and kind[0] in _STORAGE_CLASS.findall(start)):
                raise ValueError(f"its slice {path.name} is truncated or damaged")


def _through(affine: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The affine of a stack of slices at these RAS positions, which a tilted gantry shears."""
    span, normal = positions[-1] - positions[0], np.cross(*affine[:3, :2].T)
    upright = normal * (span @ normal) / (normal @ normal)
    # Rounded positions drift a little, and many programs refuse any shear.
    if np.linalg.norm(span - upright) < 0.1 * np.linalg.norm(affine[:3, 0]):
        span = upright
    return homogeneous(np.column_stack([affine[:3, :2], span / (len(positions) - 1)]), positions[0])


def read_series(slices: Sequence[Slice]) -> tuple[np.ndarray, np.ndarray]:
    if len(slices) == 1:
        return read_file(slices[0].path)
    # One by one, since ITK casts a series to the type that the first slice's slope calls for.
    array = np.concatenate([sitk.read(each.path, _GDCM)[0].swapaxes(0, 2) for each in slices]).swapaxes(0, 2)
    return array, _through(slices[0].affine, np.array([each.affine[:3, 3] for each in slices]))


def read_file(path: str) -> tuple[np.ndarray, np.ndarray]:
    """One file's (x, y, z, *channels) voxels and affine. Frames are slices only if it gives them places."""
    array, affine = sitk.read(path)
    if array.shape[2] == 1:
        return array, affine
    data = header(path)
    if _SLICE_POINTERS & set(np.ravel(data.get("FrameIncrementPointer", [])).tolist()):
        return array, affine
    scalings = _of_frames(data, "PixelValueTransformationSequence", "RescaleSlope", "RescaleIntercept")
    if len(np.unique(scalings, axis=0)) > 1:  # ITK gives every frame the first one's.
        array = (array - scalings[0, 1]) / scalings[0, 0] * scalings[:, 0] + scalings[:, 1]
    positions = _of_frames(data, "PlanePositionSequence", "ImagePositionPatient")
    if len(np.unique(positions, axis=0)) < 2:
        if "SpacingBetweenSlices" in data and not {"FrameTime", "FrameTimeVector"} & set(data.dir()):
            return array, affine
        return array[:, :, None], affine
    if np.ptp(_of_frames(data, "PlaneOrientationSequence", "ImageOrientationPatient"), axis=0).max() > 1e-2:
        raise ValueError("its frames differ in orientation, as a localiser does from the slices")
    positions = positions @ orientation_ras_lps(np.eye(4))[:3, :3]
    order = np.argsort(positions @ np.cross(*affine[:3, :2].T), kind="stable")
    _check_even(positions[order], [f"frame {n + 1}" for n in order])
    return array[:, :, order], _through(affine, positions[order])


def _of_frames(data: Any, group: str, *names: str) -> np.ndarray:
    """The (frames, values) that each frame of an enhanced file states for itself; one row of zeros if they do not."""
    frames = data.get("PerFrameFunctionalGroupsSequence")
    if not (frames and all(frame.get(group) and names[0] in frame[group][0] for frame in frames)):
        return np.zeros((1, 1))
    return np.array([np.hstack([frame[group][0].get(name) for name in names]) for frame in frames], float)
