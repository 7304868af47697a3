"""Scans and data lists in, images and transforms out."""

from monai_geoaug.io.cohort import Cohort
from monai_geoaug.io.files import stem
from monai_geoaug.io.fingerprints import group_name
from monai_geoaug.io.formats.headers import MAX_VOXELS
from monai_geoaug.io.listing.discovery import list_items
from monai_geoaug.io.reading import read_image
from monai_geoaug.io.scan import Scan, as_scan
from monai_geoaug.io.writing import atomic_path, label_paths, output_suffix, write_field, write_label, write_like

__all__ = [
    "MAX_VOXELS",
    "Cohort",
    "Scan",
    "as_scan",
    "atomic_path",
    "group_name",
    "label_paths",
    "list_items",
    "output_suffix",
    "read_image",
    "stem",
    "write_field",
    "write_label",
    "write_like",
]
