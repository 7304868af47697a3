from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
from scipy.spatial.transform import Rotation

from monai_geoaug.io import list_items


@pytest.fixture
def oblique():
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec([0.1, -0.2, 0.3]).as_matrix() * [-0.8, 1.5, 3.0]
    affine[:3, 3] = [12, -30, 7]
    return affine


@pytest.fixture
def noise():
    rng = np.random.default_rng(0)
    return lambda *shape, dtype="int16": rng.uniform(0, 200, shape or (9, 8, 7)).astype(dtype)


@pytest.fixture
def nifti(tmp_path, oblique, noise):
    """Writes a NIfTI file under ``tmp_path``: new noise on an oblique grid, unless told otherwise."""

    def write(name, array=None, affine=oblique):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        nibabel.Nifti1Image(noise() if array is None else array, affine).to_filename(path)
        return str(path)

    return write


@pytest.fixture
def itk_file(tmp_path, nifti):
    """Writes the same kind of scan in any format of ITK's."""

    def write(name, array=None, compress=False):
        image = SimpleITK.ReadImage(nifti(".source.nii", array))
        for key in image.GetMetaDataKeys():
            image.EraseMetaData(key)
        SimpleITK.WriteImage(image, str(tmp_path / name), compress)
        return str(tmp_path / name)

    return write


@pytest.fixture
def series(tmp_path, noise):
    """Writes a CT series of five slices, 2 mm apart, in files without a suffix."""
    pydicom = pytest.importorskip("pydicom")

    def write(name):
        folder, uid = tmp_path / name, pydicom.uid.generate_uid()
        folder.mkdir(parents=True)
        for n in range(5):
            data = pydicom.Dataset()
            data.SOPClassUID, data.SeriesInstanceUID = pydicom.uid.CTImageStorage, uid
            data.set_pixel_data(noise(32, 24), "MONOCHROME2", 16)
            data.Modality, data.InstanceNumber, data.PixelSpacing = "CT", n, [0.5, 0.75]
            data.ImagePositionPatient, data.ImageOrientationPatient = [3, 4, 2 * n], [1, 0, 0, 0, 1, 0]
            data.RescaleSlope, data.RescaleIntercept = 1, -1024
            data.save_as(folder / f"IM{n}", enforce_file_format=True)
        return folder

    return write


@pytest.fixture
def tree(tmp_path):
    def make(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        return tmp_path

    return make


@pytest.fixture
def found(tmp_path):
    """The image and the label of each scan that some data lists, relative to the test's folder."""

    def relative(value):
        return [*map(relative, value)] if isinstance(value, list) else Path(value).relative_to(tmp_path).as_posix()

    return lambda data, **options: [
        tuple(relative(item[key]) for key in ("image", "label") if key in item) for item in list_items(data, **options)
    ]
