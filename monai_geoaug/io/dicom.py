"""Find the slices of a DICOM series, and make sure that all of them are there."""

import os
import re
from pathlib import Path

import numpy as np
lazy import SimpleITK

from monai_geoaug.io import files

_STORAGE_CLASS = re.compile(rb"1\.2\.840\.10008\.5\.1\.4\.1\.1[.\d]+")
_META_BYTES = 256
_UNEVENNESS = 0.1  # Of the usual gap: far above the rounding of positions, far below one missing slice.


def itk_header(path: str) -> SimpleITK.ImageFileReader:
    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(path)
    reader.ReadImageInformation()
    return reader


def series_in(folder: files.PathLike) -> list[list[str]]:
    """The files of each series in a folder, in order of position."""
    reader, folder = SimpleITK.ImageSeriesReader, os.fspath(folder)
    if not any(map(files.is_dicom, files.visible(folder))):
        return []
    return [list(reader.GetGDCMSeriesFileNames(folder, uid)) for uid in reader.GetGDCMSeriesIDs(folder)]


def checked_slices(folder: str) -> list[SimpleITK.ImageFileReader]:
    """The headers of a folder's one series. Readers turn a missing slice into a wrong spacing, so it is an error."""
    series = series_in(folder)
    if len(series) != 1:
        raise ValueError(f"it holds {len(series)} readable DICOM series, and a scan's folder must hold exactly one")
    slices = [itk_header(path) for path in series[0]]
    _check_none_skipped(folder, series[0])
    gaps = np.linalg.norm(np.diff([header.GetOrigin() for header in slices], axis=0), axis=1)
    if len(gaps):
        usual = np.sort(gaps)[(len(gaps) - 1) // 2]
        worst = int(np.abs(gaps - usual).argmax())
        if abs(gaps[worst] - usual) >= _UNEVENNESS * usual:
            before, after = (Path(path).name for path in series[0][worst : worst + 2])
            raise ValueError(
                f"the DICOM series has missing, repeated or unevenly spaced slices: {before} and {after} are "
                f"{gaps[worst]:.4g} mm apart, where the usual gap is {usual:.4g} mm"
            )
    return slices


def _check_none_skipped(folder: str, series: list[str]) -> None:
    """GDCM skips a slice that it cannot parse, which leaves no gap at either end of the series."""
    listed, kind = {Path(path).name for path in series}, _STORAGE_CLASS.search(files.head(series[0], _META_BYTES))
    for path in files.parts(folder):
        if path.name not in listed:
            start = files.head(path, _META_BYTES)
            # Reports and structure sets often lie beside the slices, and state another class.
            if not start.strip(b"\0") or (kind and kind[0] in _STORAGE_CLASS.findall(start)):
                raise ValueError(f"its slice {path.name} is truncated or damaged")
