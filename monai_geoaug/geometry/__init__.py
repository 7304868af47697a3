"""Grids, metrics, geodesic shooting and deformations.

Conventions, which hold in the whole package:

- An image is (channels, *spatial), and a voxel coordinate lists its array indices in that same order.
- The world is RAS, in mm. A 2D image lies in the plane of the two world axes closest to it.
- A field of vectors or of points is (dims, *spatial).
- A stored map pulls: it sends a position in the output to the position in the input that is shown there. Anatomy
  moves the other way.
"""

from monai_geoaug.geometry.deformation import Deformation
from monai_geoaug.geometry.grid import Grid
from monai_geoaug.geometry.metric import GaussianMetric, Metric, SobolevMetric
from monai_geoaug.geometry.shooting import ShapeSpace

__all__ = ["Deformation", "GaussianMetric", "Grid", "Metric", "ShapeSpace", "SobolevMetric"]
