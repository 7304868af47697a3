"""Affine and LDDMM registration, templates of a cohort, and labels carried between scans."""

from monai_geoaug.registration.lddmm import RegistrationSettings
from monai_geoaug.registration.pair import register
from monai_geoaug.registration.propagation import propagate_labels

__all__ = ["RegistrationSettings", "propagate_labels", "register"]
