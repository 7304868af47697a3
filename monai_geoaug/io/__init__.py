"""Scans and data lists in, images and transforms out."""

from monai_geoaug.io.cohort import Cohort
from monai_geoaug.io.fingerprints import group_name
from monai_geoaug.io.formats.headers import MAX_VOXELS
from monai_geoaug.io.listing.discovery import list_items
from monai_geoaug.io.reading import read_image
from monai_geoaug.io.scan import Scan, as_scan
from monai_geoaug.io.writing import atomic_path

__all__ = ["MAX_VOXELS", "Cohort", "Scan", "as_scan", "atomic_path", "group_name", "list_items", "read_image"]
