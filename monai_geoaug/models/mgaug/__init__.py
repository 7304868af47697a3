"""MGAug: a Gaussian-mixture variational autoencoder of initial velocities (Hossain and Zhang)."""

from monai_geoaug.models.mgaug.model import MGAug
from monai_geoaug.models.mgaug.settings import TrainingSettings

__all__ = ["MGAug", "TrainingSettings"]
