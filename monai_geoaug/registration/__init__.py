"""Affine and LDDMM registration, and templates of a cohort."""

from monai_geoaug.registration.lddmm import RegistrationSettings
from monai_geoaug.registration.pair import register

__all__ = ["RegistrationSettings", "register"]
