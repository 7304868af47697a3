"""MGAug: a Gaussian-mixture variational autoencoder of initial velocities (Hossain and Zhang)."""

from monai_geoaug.models.mgaug.joint import JointSettings, train_jointly
from monai_geoaug.models.mgaug.model import MGAug
from monai_geoaug.models.mgaug.settings import TrainingSettings

__all__ = ["JointSettings", "MGAug", "TrainingSettings", "train_jointly"]
