"""The tables of the sets in docs/data.md, laid out as their makers publish them."""

import pytest
from data_helpers import GRID, RIGHT, contents, encoded, make, shades, write

from data import open_training_set, open_validation_set

SETS = {  # the table's name, its header, a row, and an image
    "CelebA": ("Anno/identity_CelebA.txt", "", "0000{p}{s}.jpg {p}", "Img/img_align_celeba/0000{p}{s}.jpg"),
    "VehicleID": ("train_test_split/train_list.txt", "", "00000{p}{s} {p}", "image/00000{p}{s}.jpg"),
    "Stanford Online Products": (
        "Ebay_train.txt",
        "image_id class_id super_class_id path",
        "{row} {p} {half} mug_final/{p}_{s}.JPG",
        "mug_final/{p}_{s}.JPG",
    ),
    "Happywhale": (
        "train.csv",
        "image,species,individual_id",
        "f{p}{s}.jpg,orca{half},{p}",
        "train_images/f{p}{s}.jpg",
    ),
    "wildlife-datasets": (
        "metadata.csv",
        "image_id,identity,path,date,orientation,species,split,dataset,cluster_id",
        "{row},{p},images/{p}/{s}.jpg,2020-01-0{s},left,zebra,train,Plains{half},c{s}",
        "images/{p}/{s}.jpg",
    ),
}


@pytest.mark.parametrize("name", SETS)
def test_a_table_of_classes(tmp_path, name):
    table, header, row, image = SETS[name]
    found = open_training_set(make(tmp_path / name, row, image, table, [header]))
    assert contents(found) == RIGHT
    assert list(found.class_names) == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("table", "folder", "above"),
    [
        ("pairs.txt", ".", "1\t600\n"),
        ("pairs.txt", "lfw", "600\n"),
        ("txts/African/African_pairs.txt", "data/African", ""),
    ],
    ids=["LFW", "LFW's development set", "RFW"],
)
@pytest.mark.parametrize("matches", [600, 300])
def test_pairs_by_names_and_numbers(tmp_path, table, folder, above, matches):
    for p, s in GRID:
        write(tmp_path / "set" / folder / f"m.0{p}/m.0{p}_000{s}.jpg", encoded(10 * p + s))
    lines = "m.00\t1\t2\n" * matches + "m.01\t0\tm.03\t2\n" * (1200 - matches)
    found = open_validation_set(write(tmp_path / "set" / table, (above + lines).encode()))
    assert found.same.tolist() == [True] * matches + [False] * (1200 - matches)
    assert found.pairs[[0, -1]].tolist() == found.pairs[[matches - 1, matches]].tolist()
    assert [shades(found)[i] for i in (0, -1)] == [[1, 2], [10, 32]]
