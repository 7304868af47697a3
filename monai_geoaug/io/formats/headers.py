"""Refuse a file by its header, before any voxel is allocated."""

import bz2
import math
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag
lazy import nrrd
lazy import SimpleITK

from monai_geoaug.io import files
from monai_geoaug.io.formats import dicom, nrrds, pictures, sitk

MAX_VOXELS = 2**33
_SMALL = 2**26  # Bytes that a reader may be left to allocate on a compressed file's word.
_RATIO = 4096  # Neither deflate nor LZW expands by more, and no scan does under another codec.
_CHUNK = 2**20


def check_file(path: str) -> None:
    """Raise if ``LoadImage`` should not be given this file. A format that we do not read only has to exist."""
    files.check_exists(path)
    with files.reading(path):
        if not os.path.isdir(location := os.path.expanduser(path)):
            check_header(location)
        elif localisers := check_series(location)[1]:
            raise ValueError(f"LoadImage would take the localiser {Path(localisers[0].path).name} for a slice")


def check_series(folder: str) -> tuple[list[dicom.Slice], list[dicom.Slice]]:
    """The slices and the localisers of a folder, if it holds one whole volume."""
    slices, localisers = dicom.checked_slices(folder)
    _voxels((*slices[0].size, len(slices)))
    check_header(slices[0].path)  # The others have its size, and are read one by one.
    return slices, localisers


def check_header(path: str) -> None:
    """Raise if a file is too large, or holds less than its header says."""
    suffix = files.suffix(path)
    if os.path.getsize(path) == 0:
        raise ValueError("it is empty")
    if path.endswith(".img") and os.path.exists(pair := f"{path[:-4]}.hdr"):
        check_header(pair)
    elif suffix in (*files.NIFTI, *files.MGH, ".hdr"):
        proxy = load_header(path).dataobj
        data = proxy.file_like if suffix == ".hdr" else path
        needed = proxy.offset + _voxels(proxy.shape) * proxy.dtype.itemsize
        _check_stored(data, 0, needed, "gzip" if data.lower().endswith("gz") else "raw")
    elif suffix == ".npy":
        _check_npy(path)
    elif suffix in files.PICTURES:
        with Image.open(path) as picture:
            _check_stored(path, 0, _voxels(picture.size) // (8 if picture.mode in "1P" else 1), "other")
    elif suffix in nrrds.SUFFIXES:
        _check_nrrd(path)
    elif suffix in files.TIFF:
        _check_tiff(path)
    elif suffix in (".mha", ".mhd"):
        _check_metaimage(path)
    elif files.is_dicom(Path(path)):
        _check_dicom(path)


def load_header(path: str) -> Any:
    """nibabel's image, with no voxel read. It would leave an MGH file open, and parse the tail of one."""
    if files.suffix(path) not in files.MGH:
        return nibabel.load(path)
    with nibabel.openers.ImageOpener(path) as file:
        header = nibabel.MGHImage.header_class(file.read(90), check=True)
    return nibabel.MGHImage(nibabel.arrayproxy.ArrayProxy(path, header), header.get_affine(), header)


def _voxels(shape: Sequence[int]) -> int:
    """How many a header claims, if that is a number that a scan can have."""
    shape = tuple(map(int, shape))
    if min(shape, default=0) < 1:
        raise ValueError(f"its header claims a shape of {shape}, which holds no voxel")
    if math.prod(shape) > MAX_VOXELS:
        raise ValueError(f"its header claims a shape of {shape}, above the limit of {MAX_VOXELS:,} voxels")
    return math.prod(shape)


def _check_stored(path: files.PathLike, offset: int, needed: int, encoding: str) -> None:
    """Raise unless the file holds ``needed`` bytes from ``offset`` on, as far as its encoding lets us tell."""
    held = os.path.getsize(path) - offset
    if encoding != "raw":
        if needed <= _SMALL:
            return
        held = held * _RATIO if encoding == "other" else _unpacked(path, offset, needed, encoding)
    if held < needed:
        raise ValueError(f"it is truncated, and cannot hold the {needed:,} bytes that its header describes")


def _unpacked(path: files.PathLike, offset: int, needed: int, encoding: str) -> int:
    """The length of a compressed stream, counted no further than ``needed`` and without keeping it."""
    with open(path, "rb") as file:
        # gzip ends with its length, which spares an ordinary file from being unpacked twice.
        if file.seek(-4, os.SEEK_END) * _RATIO > needed == int.from_bytes(file.read(4), "little"):
            return needed
        file.seek(offset)
        if encoding == "bzip2":
            with bz2.open(file) as unpacked:
                return unpacked.seek(needed)
        count, data, stream = 0, b"", None
        while count < needed and (data := data or file.read(_CHUNK // 256)):
            stream = stream or zlib.decompressobj(zlib.MAX_WBITS | 32)
            count += len(stream.decompress(data))
            data, stream = (stream.unused_data, None) if stream.eof else (b"", stream)
    return count


def _check_npy(path: str) -> None:
    with open(path, "rb") as file:
        first = np.lib.format.read_magic(file) == (1, 0)
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(file)
        _check_stored(path, file.tell(), _voxels(shape) * dtype.itemsize, "raw")


def _check_nrrd(path: str) -> None:
    with open(path, "rb") as file:
        header, offset = nrrd.read_header(file), file.tell()
    if not {"sizes", "type", "encoding"} <= header.keys():
        raise ValueError("its header lacks the sizes, the type or the encoding")
    if header.get("line skip", header.get("lineskip", 0)) > _CHUNK:
        raise ValueError("its header skips more lines than it can have")
    encoding = {"gz": "gzip", "gzip": "gzip", "bz2": "bzip2", "bzip2": "bzip2"}.get(header["encoding"], "raw")
    is_text = encoding == "raw" and header["encoding"] != "raw"
    needed = _voxels(header["sizes"]) * (1 if is_text else nrrd.reader._determine_datatype(header).itemsize)
    _check_detached(path, offset, needed, encoding)


def _check_detached(path: str, offset: int, needed: int, encoding: str) -> None:
    """The voxels follow the header, or lie in the file that it names, or in many files beside it."""
    if len(parts := files.parts(path)) > 1:
        _check_stored(parts[1], 0, needed, encoding)
    elif files.suffix(path) not in files.DETACHED:
        _check_stored(path, offset, needed, encoding)
    elif needed > sum(map(os.path.getsize, Path(path).parent.iterdir())) * (1 if encoding == "raw" else _RATIO):
        raise ValueError("its voxel data is missing or truncated")


def _check_tiff(path: str) -> None:
    tags = pictures.tiff_tags(path)
    needed = _voxels(sitk.header(path).GetSize()) * sum(tags.get(Tag.BitsPerSample, (1,))) // 8
    _check_stored(path, 0, needed, "raw" if tags.get(Tag.Compression, 1) == 1 else "other")


def _check_metaimage(path: str) -> None:
    found = re.match(rb"(?s).*?ElementDataFile[^\n]*\n?", files.head(path, _CHUNK))
    # ITK overruns a buffer where there are more than ten axes.
    if not found or re.findall(rb"NDims\W*(\S*)", found[0]) not in ([b"2"], [b"3"], [b"4"], [b"5"]):
        raise ValueError("its header is truncated, or does not describe an image of 2 to 5 axes")
    text, header = found[0], sitk.header(path)
    itemsize = SimpleITK.Image([1, 1], header.GetPixelID()).GetSizeOfPixelComponent()
    shape = (*header.GetSize(), header.GetNumberOfComponents())
    needed = _voxels(shape) * (1 if re.search(rb"BinaryData *= *[Ff0]", text) else itemsize)
    _check_detached(path, len(text), needed, "gzip" if re.search(rb"CompressedData *= *[Tt1]", text) else "raw")


def _check_dicom(path: str) -> None:
    data = dicom.header(path)
    if not (data.get("Rows") and data.get("Columns")):
        raise ValueError("it is a DICOM file without an image, or truncated")
    shape = (data.Columns, data.Rows, int(data.get("NumberOfFrames") or 1))
    # YBR_FULL_422 stores two samples of its three.
    needed = _voxels(shape) * min(data.get("SamplesPerPixel", 1), 2) * data.get("BitsAllocated", 8) // 8
    is_raw = re.fullmatch(r"(1\.2\.840\.10008\.1\.2(\.[12])?)?", data.file_meta.get("TransferSyntaxUID", ""))
    _check_stored(path, 0, needed, "raw" if is_raw else "other")
