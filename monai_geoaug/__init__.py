"""Learned, invertible, fold-free deformation augmentation for MONAI."""

from monai_geoaug.geometry import Deformation, GaussianMetric, SobolevMetric
from monai_geoaug.geometry.provenance import PlacementError
from monai_geoaug.inferers import GeodesicTTAInferer, Prediction
from monai_geoaug.label_fusion.propagation import propagate_labels
from monai_geoaug.models import GeodesicSubspace, Model, RandomGeodesics, ShapeStatistics, load_model
from monai_geoaug.models.mgaug import MGAug, TrainingSettings
from monai_geoaug.placement.tie import Tie
from monai_geoaug.registration import RegistrationSettings, register
from monai_geoaug.report import preview
from monai_geoaug.training.settings import JointSettings
from monai_geoaug.training.trainer import train_jointly
from monai_geoaug.transforms.align import GeodesicAlignD, GeodesicAlignd, GeodesicAlignDict
from monai_geoaug.transforms.appearance import (
    RandGeodesicAppearanceD,
    RandGeodesicAppearanced,
    RandGeodesicAppearanceDict,
)
from monai_geoaug.transforms.batch import RandGeodesicBatchD, RandGeodesicBatchd, RandGeodesicBatchDict
from monai_geoaug.transforms.crop import RandGeodesicCropD, RandGeodesicCropd, RandGeodesicCropDict
from monai_geoaug.transforms.deform import (
    RandGeodesicDeform,
    RandGeodesicDeformD,
    RandGeodesicDeformd,
    RandGeodesicDeformDict,
)
from monai_geoaug.version import VERSION as __version__

__all__ = [
    "Deformation",
    "GaussianMetric",
    "GeodesicAlignD",
    "GeodesicAlignDict",
    "GeodesicAlignd",
    "GeodesicSubspace",
    "GeodesicTTAInferer",
    "JointSettings",
    "MGAug",
    "Model",
    "PlacementError",
    "Prediction",
    "RandGeodesicAppearanceD",
    "RandGeodesicAppearanceDict",
    "RandGeodesicAppearanced",
    "RandGeodesicBatchD",
    "RandGeodesicBatchDict",
    "RandGeodesicBatchd",
    "RandGeodesicCropD",
    "RandGeodesicCropDict",
    "RandGeodesicCropd",
    "RandGeodesicDeform",
    "RandGeodesicDeformD",
    "RandGeodesicDeformDict",
    "RandGeodesicDeformd",
    "RandomGeodesics",
    "RegistrationSettings",
    "ShapeStatistics",
    "SobolevMetric",
    "Tie",
    "TrainingSettings",
    "__version__",
    "load_model",
    "preview",
    "propagate_labels",
    "register",
    "train_jointly",
]
