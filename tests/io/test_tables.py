import pytest

from monai_geoaug.io import list_items


@pytest.fixture
def table(tree):
    def write(text, encoding="utf-8"):
        path = tree("x/é, 1.nii", "x/b.nii", "y/a.nii") / "list.csv"
        path.write_bytes(text.encode(encoding))
        return path

    return write


@pytest.mark.parametrize(
    "text",
    [
        'image,label\n"x/é, 1.nii",y/a.nii\nx/b.nii\n',
        "\ufeffsep=;\r\nScans;\r\n;\r\n Image ;LABEL;\r\nx\\é, 1.nii ; y\\a.nii;\r\nx/b.nii;N/A;\r\n;;\r\n",
        "\tmask_path\tImage File\tlabel_count\n0\ty/a.nii\tx/é, 1.nii\t3\n# checked\n1\t\tx/b.nii\t0",
        'image,label,Split\n"x/é, 1.nii",y/a.nii,Train\nv.nii,,Val\nimage,label,Split\nx/b.nii,,\nt.nii,,external\n',
    ],
)
def test_tables_as_people_save_them(table, found, text):
    assert found(table(text)) == [("x/é, 1.nii", "y/a.nii"), ("x/b.nii",)]


def test_other_columns_are_kept(table, tmp_path):
    path = table("t1,id,label,roi,Fold\nx/b.nii,007,benign,y/a.nii,1.0\ny/a.nii,008,benign,,0\n")
    assert list_items(path, "t1", fold=0) == [
        {"t1": f"{tmp_path}/x/b.nii", "id": "007", "label": "benign", "roi": f"{tmp_path}/y/a.nii", "Fold": "1.0"}
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x/b.nii,y/a.nii\n", "no column named 'image'"),
        ("image,label\n", "lists no scans"),
        ("image,Image\na.nii,b.nii\n", "two columns"),
        ("image,mask,seg\na.nii,b.nii,c.nii\n", "both 'mask' and 'seg'"),
        ("image,label\nx/é, 1.nii,y/a.nii\n", "Line 2 .* more cells"),
        ("image,label\nx/b.nii,\n,y/a.nii\n", "Line 3 .* nothing under 'image'"),
        ('image,note\nx/b.nii,"open\ny/a.nii,shut\n', "quotation mark"),
        ("image,age\nx/b.nii,3\nTotal,3\n", "Line 3 .* no scan's path"),
        ("image,subset\nx/b.nii,test\n", "marks every scan"),
    ],
)
def test_a_bad_table_is_refused(table, text, cause):
    with pytest.raises(ValueError, match=cause):
        list_items(table(text))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_another_encoding_is_refused(table, encoding):
    with pytest.raises(ValueError, match="CSV UTF-8"):
        list_items(table("image\né.nii\n", encoding))
