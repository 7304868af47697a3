"""Pictures and summaries of a model, for a person to judge it by."""

from monai_geoaug.report.previews import preview
from monai_geoaug.report.summary import summarise

__all__ = ["preview", "summarise"]
