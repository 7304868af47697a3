"""Write images and displacement fields, so that a killed process leaves no damaged file."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import orientation_ras_lps, to_affine_nd
from torch import Tensor
lazy import SimpleITK
lazy from PIL import Image

from monai_geoaug.geometry.deformation import Deformation
from monai_geoaug.geometry.images import voxels
from monai_geoaug.geometry.provenance import is_unplaced
from monai_geoaug.io import files
from monai_geoaug.io.reading import file_layout, read_image

_LOSSLESS_PICTURES = (".png", ".bmp")
_WRITABLE = (*files.NIFTI, *files.ITK_SINGLE, *_LOSSLESS_PICTURES, ".npy")
# A pair of files cannot be replaced atomically, and JPEG would invent classes in a label.
_SUBSTITUTES = {".mhd": ".mha", ".nhdr": ".nrrd", ".jpg": ".png", ".jpeg": ".png"}


@contextmanager
def atomic_path(path: files.PathLike) -> Iterator[Path]:
    """Yield a hidden path to write to, which replaces ``path`` if the block succeeds. Missing folders are made."""
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{secrets.token_hex(4)}-{path.name}")
    temporary.touch(exist_ok=False)
    try:
        mode = temporary.stat().st_mode
        yield temporary
        temporary.chmod(mode)  # Some writers replace the file with a private one.
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def output_suffix(original: files.PathLike) -> str:
    """The suffix to write a copy of ``original`` with: its own, or the nearest lossless single-file format's."""
    suffix = files.suffix(original)
    return suffix if suffix in _WRITABLE else _SUBSTITUTES.get(suffix, ".nii.gz")


def write_like(values: Tensor, original: files.PathLike, path: files.PathLike) -> None:
    """Write ``values``, laid out as ``read_image(original)``, with the original's geometry, dtype and scaling.

    The suffix of ``path`` sets the format; ``output_suffix`` gives the original's.
    """
    suffix = files.suffix(path)
    if suffix not in _WRITABLE:
        raise ValueError(f"Cannot write {path}. Use one of {', '.join(_WRITABLE)}, such as {output_suffix(original)}.")
    like, values = read_image(original), voxels(values).detach().cpu()
    if values.shape != like.shape:
        raise ValueError(
            f"Cannot write {path}: the values have the shape {tuple(values.shape)}, but {original} has "
            f"{tuple(like.shape)}."
        )
    array = file_layout(values.float() if values.dtype == torch.bfloat16 else values, like).numpy()
    source = os.path.expanduser(original)
    with atomic_path(path) as temporary:
        if suffix in files.NIFTI and files.suffix(source) in files.NIFTI:
            _with_header(array, nibabel.load(source)).to_filename(temporary)
        else:
            _write_array(_stored(array, voxels(like).numpy().dtype), like, source, temporary)


def label_paths(base: Path, examples: Sequence[str], image: MetaTensor) -> list[Path]:
    """The files for a label of ``image``: one for each of another label's, in its format if that holds the affine."""
    suffixes = [output_suffix(path) for path in examples] or [".nii.gz"]
    if not is_unplaced(image):
        suffixes = [own if own in (*files.NIFTI, ".nrrd", ".mha") else ".nii.gz" for own in suffixes]
    tails = suffixes if len(suffixes) == 1 else [f"_{n:04d}{own}" for n, own in enumerate(suffixes)]
    return [base.with_name(base.name + tail) for tail in tails]


def write_label(label: MetaTensor, examples: Sequence[str], paths: Sequence[Path]) -> None:
    """Write a channel-first label to its ``label_paths``, each with the channels and the colours of its example."""
    parts = voxels(label).split(channel_counts(examples, len(label)))
    for values, example, path in zip(parts, examples or [""], paths, strict=True):
        with atomic_path(path) as temporary:
            array = (values[0] if len(values) == 1 else values.movedim(0, -1)).numpy()
            _write_array(array, label, os.path.expanduser(example), temporary)


def channel_counts(paths: Sequence[str], total: int) -> list[int]:
    """How many of a scan's channels each of its files holds."""
    return [total] if len(paths) < 2 else [len(read_image(path)) for path in paths]


def _write_array(array: np.ndarray, like: MetaTensor, original: str, path: Path) -> None:
    """Write an array whose channels, if it has any, come last, with the affine of ``like``."""
    suffix = files.suffix(path)
    if suffix in _LOSSLESS_PICTURES:
        _write_picture(array, original, path)
    elif suffix == ".npy":
        np.save(path, array)
    elif suffix in files.NIFTI:
        affine = to_affine_nd(3, like.affine.numpy())
        # NIfTI keeps its channels on the fourth axis, even for a picture.
        array = array[:, :, None] if like.ndim == 3 and array.ndim == 3 else array
        array = array.astype(np.uint8) if array.dtype == bool else array
        nibabel.Nifti1Image(array, affine, dtype=array.dtype).to_filename(path)
    else:
        _write_with_itk(array, like, path)


def write_field(deformation: Deformation, path: files.PathLike) -> None:
    """Write the displacement field of ``to_sitk()`` as ITK, ANTs and 3D Slicer read it: LPS vectors, intent 1007."""
    if files.suffix(path) not in files.NIFTI:
        raise ValueError(f"Cannot write a displacement field to {path}. Use .nii or .nii.gz.")
    with atomic_path(path) as temporary:
        SimpleITK.WriteImage(deformation.to_sitk().GetDisplacementField(), str(temporary))


def _stored(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """``array`` in a file's dtype: rounded and saturated, where a cast would truncate and wrap around."""
    if array.dtype == dtype or dtype.kind == "f":
        return array.astype(dtype, copy=False)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.rint(array.astype(np.float64)).clip(low, high).astype(dtype)


def _with_header(array: np.ndarray, original: Any) -> Any:
    slope, intercept = original.dataobj.slope, original.dataobj.inter
    if (slope, intercept) != (1, 0):
        array = (array.astype(np.float64) - intercept) / slope
    # With no affine, nibabel leaves the qform and the sform as they are; with a slope, it does not rescale.
    image = type(original)(_stored(array, original.get_data_dtype()), None, original.header)
    image.header.set_slope_inter(slope, intercept)
    return image


def _write_picture(array: np.ndarray, original: str, path: Path) -> None:
    if files.suffix(original) not in files.PICTURES:
        raise ValueError(f"A picture cannot hold the geometry of {original}. Use {output_suffix(original)}.")
    picture = Image.fromarray(array.swapaxes(0, 1))
    with Image.open(original) as source:
        if source.mode == "P":
            picture.putpalette(source.getpalette() or [])
    picture.save(path)


def _write_with_itk(array: np.ndarray, like: MetaTensor, path: Path) -> None:
    dims = like.ndim - 1
    has_channels = array.ndim > dims
    image = SimpleITK.GetImageFromArray(array.swapaxes(0, dims - 1), isVector=has_channels)
    to_lps = orientation_ras_lps(to_affine_nd(dims, like.affine.numpy()))
    spacing = np.linalg.norm(to_lps[:-1, :-1], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(to_lps[:-1, -1].tolist())
    image.SetDirection((to_lps[:-1, :-1] / spacing).ravel().tolist())
    SimpleITK.WriteImage(image, str(path), useCompression=True)
