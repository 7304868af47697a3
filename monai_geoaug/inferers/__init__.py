"""Test-time augmentation, as a MONAI inferer."""

from monai_geoaug.inferers.tta import GeodesicTTAInferer, Prediction

__all__ = ["GeodesicTTAInferer", "Prediction"]
