"""Write images and displacement fields, so that neither a killed process nor a full disk leaves a damaged file."""

import io
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import orientation_ras_lps, to_affine_nd
from numpy.lib.recfunctions import unstructured_to_structured
from torch import Tensor

from monai_geoaug.geometry.deformation import Deformation
from monai_geoaug.geometry.grid import flat_axis
from monai_geoaug.geometry.images import file_name, voxels
from monai_geoaug.geometry.provenance import is_unplaced
from monai_geoaug.io import files
from monai_geoaug.io.formats import nifti, nrrds, pictures, sitk
from monai_geoaug.io.formats.headers import load_header
from monai_geoaug.io.reading import file_layout, read_image

_LOSSLESS_PICTURES = (".png", ".bmp")
_WRITABLE = (*files.NIFTI, *files.MGH, ".nrrd", ".mha", *files.TIFF, *_LOSSLESS_PICTURES, ".npy")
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
    except OSError as error:
        raise type(error)(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        temporary.unlink(missing_ok=True)


def output_suffix(original: files.PathLike) -> str:
    """The suffix to write a copy of ``original`` with: its own, or the nearest lossless single-file format's."""
    if os.fspath(original).lower().endswith(".seg.nrrd"):  # 3D Slicer knows a segmentation by this.
        return ".seg.nrrd"
    suffix = files.suffix(original)
    return suffix if suffix in _WRITABLE else _SUBSTITUTES.get(suffix, ".nii.gz")


def write_like(values: Tensor, original: files.PathLike, path: files.PathLike, kind: files.Kind = None) -> None:
    """Write ``values``, laid out as ``read_image(original, kind)``, with the original's geometry, dtype and scaling.

    The suffix of ``path`` sets the format; ``output_suffix`` gives the original's.
    """
    suffix, source = files.suffix(path), os.path.expanduser(original)
    if suffix not in _WRITABLE:
        raise ValueError(f"Cannot write {path}. Use one of {', '.join(_WRITABLE)}, such as {output_suffix(original)}.")
    if suffix in _LOSSLESS_PICTURES and files.suffix(source) not in files.PICTURES:
        raise ValueError(f"A picture cannot hold the geometry of {original}. Use {output_suffix(original)}.")
    like, values = read_image(original, kind), voxels(values).detach().cpu()
    files.check_not_inputs([path], [source])
    if values.shape != like.shape:
        raise ValueError(
            f"Cannot write {path}: the values have the shape {tuple(values.shape)}, but {original} has "
            f"{tuple(like.shape)}."
        )
    array = file_layout(values.float() if values.dtype == torch.bfloat16 else values, like).numpy()
    affine, formats = like.affine.numpy(), {suffix, files.suffix(source)}
    with atomic_path(path) as temporary:
        if formats <= {*files.NIFTI} or (suffix in files.NIFTI and ".hdr" in formats):
            _scaled(array, source, affine).to_filename(temporary)
            return
        array = _stored(array, voxels(like).numpy().dtype)
        if formats <= {*nrrds.SUFFIXES}:
            nrrds.write_like(array, source, temporary)
        else:
            indexed = kind == "label" or like.meta.get("mode") == "P"
            _write_array(array, affine, like.ndim - 1, source, source, temporary, indexed)


def label_paths(base: Path, examples: Sequence[str], image: MetaTensor) -> list[Path]:
    """The files for a label of ``image``: one for each of another label's, in its format if that holds the affine."""
    suffixes = [output_suffix(path) for path in examples] or [".nii.gz"]
    holding: Sequence[str] = _WRITABLE if is_unplaced(image) else (*files.NIFTI, ".nrrd", ".mha")
    if files.suffix(file_name(image)) in files.NIFTI:
        # Where ITK and MONAI read its header differently, only that header puts the label in both places.
        affine = _in_itk(image)[1]
        if not np.allclose(affine, to_affine_nd(len(affine) - 1, image.affine.numpy()), atol=1e-3):
            holding = files.NIFTI
    suffixes = [own if files.suffix(own) in holding else ".nii.gz" for own in suffixes]
    tails = suffixes if len(suffixes) == 1 else [f"_{n:04d}{own}" for n, own in enumerate(suffixes)]
    return [base.with_name(base.name + tail) for tail in tails]


def write_label(label: MetaTensor, examples: Sequence[str], paths: Sequence[Path], image: MetaTensor) -> None:
    """Write a channel-first label to its ``label_paths``, each with the channels, colours or segments of its example.

    It lies where the file of ``image`` does, in every program.
    """
    parts, source = split_by_file(voxels(label), examples), os.path.expanduser(file_name(image))
    for values, example, path in zip(parts, list(map(os.path.expanduser, examples)) or [""], paths, strict=True):
        files.check_not_inputs([path], [source, example])
        with atomic_path(path) as temporary:
            array = (values[0] if len(values) == 1 else values.movedim(0, -1)).numpy()
            _write_array(array, label.affine.numpy(), label.ndim - 1, source, example, temporary)


def split_by_file(values: Tensor, paths: Sequence[str], kind: files.Kind = None) -> Sequence[Tensor]:
    """The channels of a scan that each of its files holds."""
    return [values] if len(paths) < 2 else values.split([len(read_image(path, kind)) for path in paths])


def _write_array(
    array: np.ndarray, affine: np.ndarray, dims: int, beside: str, example: str, path: Path, indexed: bool = True
) -> None:
    """Write an array whose channels come last, placed as the file ``beside`` is, with the meaning of ``example``."""
    suffix = files.suffix(path)
    if suffix in _LOSSLESS_PICTURES:
        pictures.write(array, beside, example, path, indexed)
    elif suffix in files.TIFF:
        pictures.write_tiff(array, affine, dims, beside, example, path, indexed)
    elif suffix == ".npy":
        np.save(content := io.BytesIO(), array)  # On a full disk, NumPy loses the error with its last block.
        path.write_bytes(content.getbuffer())
    else:
        array = array.astype({"bool": "uint8", "float16": "float32"}.get(array.dtype.name, array.dtype), copy=False)
        if suffix == ".nrrd":
            nrrds.write(array, affine, dims, example, path)
        elif suffix == ".mha":
            sitk.write(array, affine, dims, path)
        else:
            # These keep their channels on the fourth axis, even for a picture.
            array = array[:, :, None] if dims == 2 and array.ndim == 3 else array
            if suffix in files.MGH:
                nibabel.MGHImage(array, to_affine_nd(3, affine)).to_filename(path)
            else:
                nifti.placed(array, affine, beside).to_filename(path)


def write_field(deformation: Deformation, path: files.PathLike, image: MetaTensor | None = None) -> None:
    """Write the displacement field as ITK, ANTs and 3D Slicer read it: LPS vectors, intent 1007.

    Given the ``image`` that was deformed, the field lies where ITK puts that image's file.
    """
    if files.suffix(path) not in files.NIFTI:
        raise ValueError(f"Cannot write a displacement field to {path}. Use .nii or .nii.gz.")
    grid, source = deformation.target, os.path.expanduser(file_name(image))
    files.check_not_inputs([path], [source])
    shape, affine = (grid.shape, sitk.unsheared(grid.voxel_to_world)) if image is None else _in_itk(image)
    linear = orientation_ras_lps(affine)[:-1, :-1]
    linear = np.delete(linear, flat_axis(shape), 1) if len(shape) > grid.dims else linear
    # A shift by so many voxels is the same in every program's world.
    to_itk = linear @ grid.world_to_voxel[:-1, :-1]
    vectors = deformation.displacement().cpu().double().movedim(0, -1).numpy() @ to_itk.T
    field = nifti.placed(vectors.reshape(*(*shape, 1, 1)[:4], -1), affine, source)
    field.header.set_intent("vector")
    with atomic_path(path) as temporary:
        field.to_filename(temporary)


def _in_itk(image: MetaTensor) -> tuple[tuple[int, ...], np.ndarray]:
    """The spatial shape and the affine that ITK gives the image's file, or else a copy of it."""
    shape, source = tuple(image.shape[1:]), os.path.expanduser(file_name(image))
    if files.suffix(source) in (*files.NIFTI, *files.PICTURES):
        with suppress(RuntimeError):  # It refuses a sheared NIfTI.
            header = sitk.header(source)
            return header.GetSize()[:3], sitk.affine_of(header)
    return shape, sitk.unsheared(to_affine_nd(len(shape), image.affine.numpy()))


def _stored(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """``array`` in a file's dtype: rounded and saturated, where a cast would truncate and wrap around."""
    if array.dtype == dtype or dtype.kind == "f":
        return array.astype(dtype, copy=False)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.rint(array.astype(np.float64)).clip(low, high).astype(dtype)


def _scaled(array: np.ndarray, source: str, affine: np.ndarray) -> Any:
    """A NIfTI image that is stored as ``source`` is, and has its whole header if that is a NIfTI too."""
    original = load_header(source)
    slope, intercept, dtype = original.dataobj.slope, original.dataobj.inter, original.get_data_dtype()
    if (slope, intercept) != (1, 0):
        array = (array.astype(np.float64) - intercept) / slope
    array = unstructured_to_structured(_stored(array, dtype[0]), dtype) if dtype.names else _stored(array, dtype)
    if files.suffix(source) in files.NIFTI:
        array = array.reshape(*array.shape[:3], *original.shape[3:])
        # With no affine, nibabel leaves the qform and the sform as they are; with a slope, it does not rescale.
        image = type(original)(array, None, original.header)
    else:
        image = nifti.placed(array, affine)
    image.header.set_slope_inter(slope, intercept)
    return image
