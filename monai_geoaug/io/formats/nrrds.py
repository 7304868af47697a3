"""NRRD, whose header says which axes are space, and holds the segments of a 3D Slicer segmentation."""

import gzip
import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np
from monai.data.utils import orientation_ras_lps, to_affine_nd
lazy import nrrd

from monai_geoaug.geometry.grid import backward_axes, homogeneous
from monai_geoaug.io import files

SUFFIXES = (".nrrd", ".nhdr")
_STORAGE = re.compile(rb"(type|endian|encoding|data ?file|(line|byte) ?skip|min|max): ")
_EXTENT = re.compile(rb"^(Segment\d+_Extent:=).*")
_OFFSET = re.compile(rb"^(Segmentation_ReferenceImageExtentOffset:=).*")


def _space_axes(header: dict[str, Any]) -> list[int]:
    """The others hold layers, colours, gradients or time, and may lie anywhere."""
    rank = header["dimension"]
    kinds, directions = header.get("kinds", ["domain"] * rank), header.get("space directions", np.ones((rank, 1)))
    spatial = ("domain", "space", "none", "???")
    return [n for n in range(rank) if kinds[n].lower() in spatial and np.isfinite(directions[n]).all()][:3]


def read(path: str) -> tuple[np.ndarray, np.ndarray, int]:
    """The (*spatial, *channels) voxels, their affine, and how many axes are spatial."""
    try:
        array, header = nrrd.read(path)
    except nrrd.NRRDError as error:
        raise ValueError(f"its voxel data is truncated or damaged ({error})") from None
    axes = _space_axes(header)
    if "space directions" in header:
        linear = header["space directions"][axes, :3].T
    else:
        linear = np.diag(np.nan_to_num(header.get("spacings", np.ones(array.ndim))[axes], nan=1))
    if linear.shape == (3, 2):
        normal = np.cross(*linear.T)
        linear = np.column_stack([linear, normal / np.linalg.norm(normal)])
    affine = homogeneous(linear, np.nan_to_num(header.get("space origin", np.zeros(3))[: len(linear)]))
    affine[: backward_axes(header.get("space", ""))] *= -1
    return np.moveaxis(array, axes, range(len(axes))), affine, len(axes)


def write_like(array: np.ndarray, original: str, path: Path) -> None:
    """Write (*spatial, channels) voxels on the original's grid, under its header."""
    header = nrrd.read_header(original)
    axes, sizes = _space_axes(header), header["sizes"]
    array = np.moveaxis(array.reshape(*sizes[axes], *np.delete(sizes, axes)), range(len(axes)), axes)
    _write(array, _lines(original), sizes[axes], path)


def write(array: np.ndarray, affine: np.ndarray, dims: int, example: str, path: Path) -> None:
    """Write voxels on any grid, with the example's segments."""
    to_lps = orientation_ras_lps(to_affine_nd(dims, affine))
    shape, layered = array.shape[:dims], array.ndim > dims
    array = np.moveaxis(array, -1, 0) if layered else array
    fields = {
        "dimension": array.ndim,
        **({"space": "left-posterior-superior"} if dims == 3 else {"space dimension": dims}),
        "sizes": nrrd.format_number_list(array.shape),
        "space directions": "none " * layered + nrrd.format_matrix(to_lps[:-1, :dims].T),
        "kinds": " ".join(["list"] * layered + ["domain"] * dims),
        "space origin": nrrd.format_vector(to_lps[:-1, -1]),
    }
    lines = [b"NRRD0004", *(f"{key}: {value}".encode() for key, value in fields.items())]
    if files.suffix(example) in SUFFIXES:
        lines += [_OFFSET.sub(rb"\g<1>0 0 0", line) for line in _lines(example) if b":=" in line]
    _write(array, lines, shape, path)


def _lines(path: str) -> list[bytes]:
    """The header, but for how the voxels are stored. As bytes: pynrrd would drop the accents of a segment's name."""
    with open(path, "rb") as file:
        return [line.rstrip(b"\r\n") for line in itertools.takewhile(bytes.strip, file) if not _STORAGE.match(line)]


def _write(array: np.ndarray, lines: list[bytes], shape: Any, path: Path) -> None:
    # Slicer reads a segment only within its extent, which a deformed one has left.
    extent = b" ".join(b"0 %d" % (size - 1) for size in (*shape, 1)[:3])
    lines = [_EXTENT.sub(rb"\g<1>" + extent, line) for line in lines]
    name = {"float32": "float", "float64": "double"}.get(array.dtype.name, array.dtype.name)
    storage = f"type: {name}\nendian: little\nencoding: gzip".encode()
    voxels = gzip.compress(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes("F"), 1, mtime=0)
    path.write_bytes(b"\n".join([lines[0], storage, *lines[1:], b"", voxels]))
