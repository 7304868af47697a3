"""Distributions of deformations, and how scans are tied to them."""

from monai_geoaug.geometry.provenance import PlacementError
from monai_geoaug.models.base import Model
from monai_geoaug.models.loading import load_model
from monai_geoaug.models.mgaug import JointSettings, MGAug, TrainingSettings, train_jointly
from monai_geoaug.models.random import RandomGeodesics
from monai_geoaug.models.statistics import ShapeStatistics
from monai_geoaug.models.subspace import GeodesicSubspace
from monai_geoaug.models.tie import Tie

__all__ = [
    "GeodesicSubspace",
    "JointSettings",
    "MGAug",
    "Model",
    "PlacementError",
    "RandomGeodesics",
    "ShapeStatistics",
    "Tie",
    "TrainingSettings",
    "load_model",
    "train_jointly",
]
