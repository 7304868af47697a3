"""Write NIfTI. nibabel, MONAI and ITK each place an odd header differently, so a header is copied, never rebuilt."""

from typing import Any

import nibabel
import numpy as np
from monai.data.utils import to_affine_nd

from monai_geoaug.io import files
from monai_geoaug.io.formats import sitk

_PLACEMENT = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def placed(array: np.ndarray, affine: np.ndarray, beside: str = "") -> nibabel.Nifti1Image:
    """An image that lies where the file ``beside`` does if that is a NIfTI, and otherwise at ``affine``."""
    if files.suffix(beside) in files.NIFTI:
        original: Any = nibabel.load(beside)
        image = type(original)(array, None, dtype=array.dtype)
        for field in _PLACEMENT:
            image.header[field] = original.header[field]
        return image
    affine = to_affine_nd(3, affine)
    image = nibabel.Nifti1Image(array, affine, dtype=array.dtype)
    image.header.set_qform(sitk.unsheared(affine), "aligned")  # ITK refuses a sheared sform that has no qform.
    image.header.set_xyzt_units("mm")
    return image
