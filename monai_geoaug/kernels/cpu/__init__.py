"""The tuned CPU kernels behind the same functions as ``plain``: tensors in, numba in between, tensors out."""

# ruff: noqa: F401
from monai_geoaug.kernels.cpu.fields import compose, folds, regrid, shoot_onto
from monai_geoaug.kernels.cpu.jit import COMPILED
from monai_geoaug.kernels.cpu.sampling import sample, slopes
from monai_geoaug.kernels.cpu.separable import along_short_axes
from monai_geoaug.kernels.cpu.sharpening import sharpen
from monai_geoaug.kernels.cpu.shooting import peak_speed, shoot
from monai_geoaug.kernels.cpu.warping import map_grid, map_points, warp
