"""Affine and LDDMM registration of a moving image to fixed ones."""

from monai_geoaug.registration.lddmm import RegistrationSettings
from monai_geoaug.registration.pair import register

__all__ = ["RegistrationSettings", "register"]
