"""Distributions of deformations."""

from monai_geoaug.models.base import Model
from monai_geoaug.models.loading import load_model
from monai_geoaug.models.mgaug import MGAug, TrainingSettings
from monai_geoaug.models.random import RandomGeodesics
from monai_geoaug.models.statistics import ShapeStatistics
from monai_geoaug.models.subspace import GeodesicSubspace

__all__ = [
    "GeodesicSubspace",
    "MGAug",
    "Model",
    "RandomGeodesics",
    "ShapeStatistics",
    "TrainingSettings",
    "load_model",
]
