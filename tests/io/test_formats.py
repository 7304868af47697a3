"""Files as scanners, viewers and other programs leave them."""

import gzip
import resource
import tracemalloc
import warnings

import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK
import torch
from monai.data import MetaTensor
from monai.transforms import LoadImage
from PIL import Image, ImageOps

from monai_geoaug.geometry import Deformation, Grid
from monai_geoaug.geometry.grid import homogeneous
from monai_geoaug.io import read_image
from monai_geoaug.io.formats.headers import check_file
from monai_geoaug.io.labels import class_map
from monai_geoaug.io.writing import label_paths, output_suffix, write_field, write_label, write_like


def copied(path, kind=None):
    copy = path.with_name(f"copy{output_suffix(path)}")
    write_like(read_image(path, kind), path, copy, kind)
    return copy


def edit(path, **tags):
    data = pydicom.dcmread(path)
    data.update(tags)
    data.save_as(path)


def item(**tags):
    data = pydicom.Dataset()
    data.update(tags)
    return [data]


def placement(path):
    image = SimpleITK.ReadImage(path)
    return np.hstack([image.GetSize(), image.GetSpacing(), image.GetOrigin(), image.GetDirection()])


def test_a_tilted_series_with_a_slope_for_each_slice(series):
    folder = series("ct")
    for n in range(5):
        edit(folder / f"IM{n}", ImageOrientationPatient=[1, 0, 0, 0, 0.96, -0.28], RescaleSlope=[1, 0.25, 900, 2, 1][n])
    theirs = LoadImage("PydicomReader", ensure_channel_first=True)(folder)
    copy = nibabel.load(copied(folder))
    np.testing.assert_allclose(copy.affine, theirs.affine, atol=1e-5)
    np.testing.assert_array_equal(copy.get_fdata(), theirs[0].numpy())
    original = SimpleITK.ReadImage([str(folder / f"IM{n}") for n in range(5)])
    np.testing.assert_allclose(placement(copy.get_filename())[9:], original.GetDirection(), atol=1e-5)


def test_a_localiser_is_left_out_or_named(series):
    folder = series("ct")
    expected = read_image(folder)[..., 1:]
    edit(folder / "IM0", ImageOrientationPatient=[0, 1, 0, 0, 0, -1])
    with pytest.raises(ValueError, match=r"IM0.* orientation"):
        read_image(folder)
    edit(folder / "IM0", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    np.testing.assert_array_equal(read_image(folder), expected)
    with pytest.raises(ValueError, match="localiser IM0"):
        check_file(str(folder))


def test_a_series_in_time_is_named(series):
    folder = series("cine")
    for path in folder.iterdir():
        edit(path, ImagePositionPatient=[0, 0, 0])
    with pytest.raises(ValueError, match="frames in time"):
        read_image(folder)


def multi_frame(path, pixels, storage, **tags):
    data = item(SOPClassUID=storage, **tags)[0]
    data.set_pixel_data(pixels, "RGB" if pixels.ndim == 4 else "MONOCHROME2", 8 * pixels.itemsize)
    data.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize("colours", [(), (3,)])
def test_the_frames_of_a_cine_are_channels(tmp_path, noise, colours):
    frames = noise(6, 8, 9, *colours, dtype="uint8")
    storage = pydicom.uid.UltrasoundMultiFrameImageStorage
    path = multi_frame(tmp_path / "a.dcm", frames, storage, FrameTime=30, FrameIncrementPointer=0x00181063)
    expected = frames.reshape(6, 8, 9, -1).transpose(0, 3, 2, 1).reshape(-1, 9, 8, 1)
    np.testing.assert_array_equal(read_image(path), expected)
    np.testing.assert_array_equal(read_image(copied(path)), expected)


def test_the_frames_of_an_enhanced_scan_are_slices_by_position(tmp_path, noise):
    frames, heights, slopes = noise(4, 8, 9), [6, 0, 3, 9], np.array([2, 1, 0.5, 3])
    groups = [
        item(
            PlanePositionSequence=item(ImagePositionPatient=[0, 0, z]),
            PixelValueTransformationSequence=item(RescaleSlope=slope, RescaleIntercept=-5),
        )[0]
        for z, slope in zip(heights, slopes, strict=True)
    ]
    storage = pydicom.uid.EnhancedCTImageStorage
    image = read_image(multi_frame(tmp_path / "a.dcm", frames, storage, PerFrameFunctionalGroupsSequence=groups))
    np.testing.assert_allclose(image[0], (frames.T * slopes - 5)[..., np.argsort(heights)])
    np.testing.assert_allclose(image.affine[2], [0, 0, 3, 0])


@pytest.mark.parametrize("shape", [(9, 8, 7, 1, 2), (9, 8, 7, 3, 2), (9, 8, 1, 1, 3)])
def test_the_further_axes_of_a_nifti_are_channels(tmp_path, nifti, noise, shape):
    nifti("a.nii", array := noise(*shape))
    np.testing.assert_array_equal(read_image(tmp_path / "a.nii")[-1], array[..., -1, -1])
    assert copied(tmp_path / "a.nii").read_bytes() == (tmp_path / "a.nii").read_bytes()


def test_a_colour_nifti(tmp_path, nifti, noise):
    colours = noise(9, 8, 7, 3, dtype="uint8")
    nifti("a.nii", colours.view([(name, "u1") for name in "RGB"])[..., 0])
    np.testing.assert_array_equal(read_image(tmp_path / "a.nii"), np.moveaxis(colours, -1, 0))
    assert copied(tmp_path / "a.nii").read_bytes() == (tmp_path / "a.nii").read_bytes()


@pytest.mark.parametrize("name", ["a.mgz", "a.mgh"])
def test_freesurfer(tmp_path, noise, oblique, name):
    nibabel.MGHImage(array := noise(), oblique).to_filename(tmp_path / name)
    for image in map(read_image, (tmp_path / name, copied(tmp_path / name))):
        assert image.dtype == torch.int16
        np.testing.assert_array_equal(image[0], array)
        np.testing.assert_allclose(image.affine, oblique, atol=1e-4)


@pytest.mark.parametrize("space", ["RAS", "LAS", "left-anterior-superior", "LPS", "scanner-xyz"])
def test_nrrd_spaces_are_itks(tmp_path, noise, oblique, space):
    header = {"space": space, "space directions": oblique[:3, :3].T, "space origin": oblique[:3, 3]}
    nrrd.write(path := str(tmp_path / "a.nrrd"), noise(), header)
    corner = np.multiply(SimpleITK.ReadImage(path).TransformIndexToPhysicalPoint((8, 7, 6)), [-1, -1, 1])
    for image in (read_image(path), LoadImage(ensure_channel_first=True)(path)):
        np.testing.assert_allclose(Grid.of(image).corners[-1], corner, atol=1e-5)


@pytest.mark.parametrize(("axis", "kind"), [(0, "list"), (2, "time"), (3, "vector")])
def test_nrrd_channels_on_any_axis(tmp_path, noise, axis, kind):
    channels, kinds = noise(2, 9, 8, 7), ["domain"] * 3
    kinds.insert(axis, kind)
    header = {"space": "RAS", "kinds": kinds, "space directions": np.insert(np.eye(3), axis, np.nan, 0)}
    nrrd.write(str(path := tmp_path / "a.nrrd"), np.moveaxis(channels, 0, axis), header | {"encoding": "bzip2"})
    np.testing.assert_array_equal(read_image(path), channels)
    array, header = nrrd.read(str(copied(path)))
    assert header["kinds"] == kinds
    np.testing.assert_array_equal(array, np.moveaxis(channels, 0, axis))


def pages(path, array, **options):
    first, *others = map(Image.fromarray, array)
    first.save(path, save_all=True, append_images=others, **options)
    return path


@pytest.mark.parametrize(
    "description", ["ImageJ=1.53\nchannels=6", "ImageJ=1.53\nframes=6", '<Pixels SizeZ="1" SizeC="2" SizeT="3">']
)
def test_pages_that_are_channels(tmp_path, noise, description):
    path = pages(tmp_path / "a.tif", array := noise(6, 8, 9, dtype="uint16"), description=description)
    for each in (path, copied(path)):
        np.testing.assert_array_equal(read_image(each), array.transpose(0, 2, 1))


def test_pages_that_are_slices_or_unclear(tmp_path, noise):
    for count, description in ((6, ""), (3, "ImageJ=1.53\nslices=3")):
        path = pages(tmp_path / "a.tif", array := noise(count, 8, 9, dtype="uint8"), description=description)
        np.testing.assert_array_equal(read_image(copied(path))[0], array.T)
    for count, description in ((3, ""), (6, "ImageJ=1.53\nchannels=2\nslices=3")):
        with pytest.raises(ValueError, match=r"pages .*channels"):
            read_image(pages(tmp_path / "a.tif", noise(count, 8, 9, dtype="uint8"), description=description))


def shown(path):
    with open(path, "rb") as file:
        return np.asarray(ImageOps.exif_transpose(Image.open(file)).convert("RGB"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_a_turned_picture(tmp_path, noise, name, orientation):
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(noise(8, 9, dtype="uint8")).save(path := tmp_path / name, exif=exif, dpi=(150, 300))
    np.testing.assert_array_equal(shown(copy := copied(path, "image")), shown(path))
    np.testing.assert_allclose(placement(copy), placement(path), rtol=1e-4)
    theirs = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)).reshape(8, 9, -1)[..., 0].T
    np.testing.assert_allclose(read_image(path)[0], theirs, atol=1)


@pytest.mark.parametrize("kind", [None, "image", "label"])
@pytest.mark.parametrize(
    ("mode", "name"),
    [("P", "a.png"), ("P", "a.bmp"), ("P", "a.tif"), ("1", "a.tif"), ("CMYK", "a.jpg"), ("LA", "a.tif")],
)
def test_a_picture_keeps_its_colours(tmp_path, noise, mode, name, kind):
    Image.fromarray(noise(8, 9, 3, dtype="uint8")).convert(mode).save(path := tmp_path / name)
    np.testing.assert_array_equal(shown(copy := copied(path, kind)), shown(path))
    if mode == "P" and kind:
        with Image.open(copy) as picture:
            assert picture.mode == {"image": "RGB", "label": "P"}[kind]


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_mask_saved_as_jpeg_has_its_two_values(tmp_path, mode):
    mask = (np.hypot(*np.indices((40, 36)) - 18) < 11).astype(np.uint8) * 255
    Image.fromarray(mask).convert(mode).save(path := tmp_path / "a.jpg")
    assert len(np.unique(read_image(path))) > 20
    np.testing.assert_array_equal(read_image(path, "label")[-1], mask.T)


def test_colours_of_16_bits(tmp_path, noise):
    image = SimpleITK.GetImageFromArray(colours := noise(8, 9, 3, dtype="uint16") * 301, isVector=True)
    image.SetSpacing([0.25, 0.5])
    SimpleITK.WriteImage(image, tmp_path / "a.png")
    copy = SimpleITK.ReadImage(copied(tmp_path / "a.png", "image"))
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(copy), colours)
    assert copy.GetSpacing() == (0.25, 0.5)


@pytest.fixture(params=["two forms", "no form", "metres", "one slice", "2D"])
def odd_nifti(request, tmp_path, noise, oblique):
    shape = {"one slice": (9, 1, 7), "2D": (9, 8)}.get(request.param, (9, 8, 7))
    affine = {"no form": None, "2D": np.diag([2, -3, 1, 1])}.get(request.param, oblique)
    image = nibabel.Nifti1Image(noise(*shape, dtype="float32"), affine)
    if request.param == "two forms":
        image.set_qform(np.diag([0.8, 1.5, 3, 1]), "scanner", update_affine=False)
    image.header.set_xyzt_units("meter" if request.param == "metres" else "mm")
    image.to_filename(tmp_path / "a.nii")
    return tmp_path / "a.nii"


def test_a_field_and_a_label_lie_where_itk_puts_the_image(tmp_path, odd_nifti, itk_file):
    image = read_image(odd_nifti)
    grid = Grid.of(image).flattened()
    one_voxel = Deformation.affine(grid, homogeneous(np.eye(grid.dims), grid.voxel_to_world[:-1, 0]))
    write_field(one_voxel, tmp_path / "field.nii", image)
    transform = SimpleITK.DisplacementFieldTransform(SimpleITK.ReadImage(tmp_path / "field.nii"))
    theirs = SimpleITK.GetArrayFromImage(SimpleITK.Resample(SimpleITK.ReadImage(odd_nifti), transform)).T
    np.testing.assert_allclose(theirs[1:], image[0, :-1], atol=0.01)

    examples = [itk_file("example.nrrd")]
    (path,) = label_paths(tmp_path / "label", examples, image)
    write_label(MetaTensor((image.as_tensor() > 100).byte(), image.affine), examples, [path], image)
    np.testing.assert_allclose(placement(path), placement(odd_nifti), atol=1e-4, rtol=1e-5)
    assert Grid.of(read_image(path)).matches(Grid.of(image))


def test_an_input_is_never_replaced(tmp_path, nifti):
    image = read_image(path := nifti("a.nii"))
    (tmp_path / "link").symlink_to(tmp_path)
    with pytest.raises(FileExistsError, match="inputs"):
        write_like(image, path, tmp_path / "link" / "a.nii")


@pytest.fixture
def sample(tmp_path, noise, itk_file, oblique, series):
    """Writes a small file of any format."""

    def write(name):
        path = tmp_path / name
        if name.endswith((".png", ".bmp", "flat.tif")):
            Image.fromarray(noise(20, 24, dtype="uint8")).convert("P").save(path)
        elif name.endswith(".npy"):
            np.save(path, noise())
        elif name.endswith((".mgz", ".mgh")):
            nibabel.MGHImage(noise(), oblique).to_filename(path)
        elif name.endswith(".dcm"):
            (series("ct") / "IM0").rename(path)
        else:
            itk_file(name, compress=name.startswith("packed"))
        return path

    return write


FORMATS = ["a.nii", "a.nii.gz", "a.mgz", "a.mgh", "a.nrrd", "a.mha", "a.tif", "flat.tif", "a.png", "a.bmp", "a.npy"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_full_disk_leaves_nothing(tmp_path, sample, name):
    image, path = read_image(original := sample(name), "label"), tmp_path / "out" / name
    size, usual = copied(original, "label").stat().st_size, resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (0, size // 2, size - 9, size - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
        try:
            with pytest.raises(OSError, match=f"Cannot write .*{name}"):
                write_like(image, original, path, "label")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.nrrd", b"NRRD0004\ntype: short\ndimension: 3\nsizes: 700 700 700\nendian: little\nencoding: gzip\n\n"),
        ("a.mha", b"NDims = 3\nDimSize = 700 700 700\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"),
        (
            "b.mha",
            b"NDims = 2\nCompressedData = True\nDimSize = 9999 9999\nElementType = MET_INT\nElementDataFile = LOCAL\n",
        ),
    ],
    ids=["nrrd", "raw_mha", "packed_mha"],
)
def test_a_header_that_claims_too_much(tmp_path, name, start):
    (tmp_path / name).write_bytes(start + gzip.compress(np.random.default_rng(0).bytes(800_000)))
    with pytest.raises(ValueError, match=f"{name}.*truncated"):
        check_file(str(tmp_path / name))


def test_headers_that_would_crash_itk_or_fill_its_memory(sample, series):
    path = sample("a.mha")
    path.write_bytes(path.read_bytes().replace(b"NDims = 3", b"NDims = 93"))
    with pytest.raises(ValueError, match="2 to 5 axes"):
        read_image(path)
    path = series("ct") / "IM1"
    content = bytearray(path.read_bytes())
    content[-1 - 32 * 24 * 2] = 0x70  # The top byte of the pixels' length.
    path.write_bytes(content)
    with pytest.raises(ValueError, match="IM1 is truncated"):
        read_image(path.parent)


def test_a_large_file_in_several_gzip_members_passes(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((256, 256, 272))
    header.set_data_offset(352)
    content = gzip.compress(header.binaryblock + bytes(4)) + gzip.compress(bytes(2**22)) * 17
    (tmp_path / "a.nii.gz").write_bytes(content)
    check_file(str(tmp_path / "a.nii.gz"))
    (tmp_path / "a.nii.gz").write_bytes(content[:-2000])
    with pytest.raises(ValueError, match="truncated"):
        check_file(str(tmp_path / "a.nii.gz"))


def mutated(content, rng):
    """With a few of its first bytes changed, a number made longer, or its end cut off."""
    content, choice = bytearray(content), rng.integers(4)
    digits = [n for n, byte in enumerate(content[:400]) if chr(byte) in "123456789"]
    if choice == 0:
        return content[: rng.integers(len(content))]
    if choice == 1 and digits:
        content.insert(rng.choice(digits), ord("9"))
        at = rng.choice(digits)
        return content[:at] + b"9" * rng.integers(1, 9) + content[at:]
    for at in rng.integers(min(len(content), rng.choice([64, 700])), size=rng.integers(1, 5)):
        content[at] = rng.choice([0, 127, 255, rng.integers(256)])
    return content


@pytest.mark.parametrize("name", [*FORMATS, "packed.nrrd", "packed.mha", "a.hdr", "a.mhd", "a.nhdr", "a.dcm"])
def test_damaged_headers_are_read_or_refused_within_little_memory(sample, name):
    path, rng = sample(name), np.random.default_rng(0)
    unpack, pack = (gzip.decompress, gzip.compress) if name.endswith("gz") else (bytes, bytes)
    content, refusals = unpack(path.read_bytes()), []
    read_image(path)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    tracemalloc.start()
    try:
        for _ in range(40):
            path.write_bytes(pack(mutated(content, rng)))
            try:
                with warnings.catch_warnings(action="ignore"):
                    read_image(path)
            except ValueError as error:
                refusals.append(str(error))
        assert tracemalloc.get_traced_memory()[1] < 2**28
    finally:
        tracemalloc.stop()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**18
    assert refusals
    assert all(message.startswith(f"Cannot read {path}") for message in refusals)


@pytest.mark.parametrize(
    "values",
    [[[0, 0], [1, 1], [2, 1], [0, 1], [2, 0]], [[0, 0, 0], [128, 0, 0], [255, 0, 0], [1, 1, 1], [2, 2, 2]]],
    ids=["layers", "colours"],
)
def test_the_values_in_a_channel_stay_apart_whichever_are_present(values):
    label = np.array(values, np.uint8).T
    classes = class_map(label)
    assert (classes[0], len(set(classes))) == (0, 5)
    assert [class_map(label[:, [0, 0, 0, n]])[-1] for n in range(1, 5)] == classes[1:].tolist()
