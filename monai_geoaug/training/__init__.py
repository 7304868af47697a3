"""Joint learning of MGAug and the network that it augments for (Hossain and Zhang, section III-C)."""

from monai_geoaug.training.settings import JointSettings
from monai_geoaug.training.trainer import train_jointly

__all__ = ["JointSettings", "train_jointly"]
