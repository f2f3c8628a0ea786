"""Tables and lists of pairs as people publish them. Each is read rightly, or refused with a description that is."""

import pytest
from data_helpers import GRID, RIGHT, contents, make, shades, write
from helpers import refused

from data import QueryGallery, open_training_set, open_validation_set
from utils.errors import UserError

PAIRS = [((p, 0), (p, 1)) for p in range(4)] + [((p, 2), ((p + 1) % 4, 0)) for p in range(4)]


def description_of(path, open_set=open_training_set):
    with pytest.raises(UserError) as caught:
        open_set(path)
    return "\n".join(caught.value.__notes__)


@pytest.mark.parametrize("separator", [",", ";", "\t", "|", " ", "   ", ", "])
@pytest.mark.parametrize(
    "above", [[], ["People, second edition"], ["12"], ["# made in May", "Our list of people", ""]], ids=str
)
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{p}_{s}.png {p}"),
        ("", "{p} {p}_{s}.png"),
        ("", "{p}_{s} {p}"),
        ("", "1 {p}_{s}.png {p}"),
        ("", "{row} {p} {p}_{s}.png 0.9{s}"),
        ("Image Id", "{p}_{s}.png {p}"),
        ("image_id landmark_id", "{p}_{s} {p}"),
        ("id path individual_id", "{row} {p}_{s}.png {p}"),
        ("path label quality", "{p}_{s}.png {p} 0.9{s}"),
        ("image species Individual-ID", "{p}_{s}.png whale{half} {p}"),
        ("image_id class_id super_class_id path", "{row} {p} {half} {p}_{s}.png"),
    ],
)
def test_any_separator_and_anything_above(tmp_path, header, row, separator, above):
    titles = [header.replace(" ", separator)] if header else []
    assert contents(open_training_set(make(tmp_path, row.replace(" ", separator), above=above + titles))) == RIGHT


@pytest.mark.parametrize(
    ("image", "row", "names"),
    [
        ("Ada {p}/{s}.png", "Ada {p}/{s}.png {p}", "0"),
        ("00{p} Ada/{s}.png", "00{p} Ada/{s}.png {p}", "0"),
        ("Ada {p}/{s}.png", "{p} Ada {p}/{s}.png", "0"),
        ("{p}_{s}.png", "{p}_{s}.png person {p}", "person 0"),
        ("{p}_{s}.png", '"{p}_{s}.png" "no. {p} of 4"', "no. 0 of 4"),
        ("id{p}/{s}.png", "id{p}/{s}.png", "id0"),
        ("000{p}_c{s}.png", "000{p}_c{s}.png", "0"),
    ],
)
def test_spaces_in_paths_and_names_and_paths_alone(tmp_path, image, row, names):
    found = open_training_set(make(tmp_path, row, image))
    assert found.labels.tolist() == [p for p, _ in GRID]
    assert found.class_names[0] == names
    assert [shade for _, shade in contents(found)] == [shade for _, shade in RIGHT]


@pytest.mark.parametrize(
    ("header", "row", "image"),
    [
        (["path pid cam"], "{p}_{s}.png {p} {s}", "{p}_{s}.png"),
        (["CamID,File,PersonID"], "C{s},{p}_{s}.png,{p}", "{p}_{s}.png"),
        ([], "000{p}_C{s}s1.png {p} {s}", "000{p}_C{s}s1.png"),
    ],
)
def test_cameras(tmp_path, header, row, image):
    path = make(tmp_path, row, image, above=header)
    assert contents(found := open_training_set(path)) == RIGHT
    assert found.cameras.tolist() == [s for _, s in GRID]
    assert open_validation_set(path).across_cameras


@pytest.mark.parametrize(
    ("header", "row"), [([], "{p}_{s}.png, {p}, {half}"), (["file,whale,pod"], "{p}_{s}.png,{p},{half}")]
)
def test_an_open_label_is_refused_with_a_description_that_works_anywhere(tmp_path, header, row):
    text = description_of(make(tmp_path, row, above=header))
    assert contents(open_training_set(write(tmp_path / "far/away.toml", text.encode()))) == RIGHT


def test_a_second_column_that_could_be_the_label_is_named(tmp_path, capsys):
    open_training_set(make(tmp_path, "{p}_{s}.png,{p},{half}", above=["path,label,identity"]))
    assert "the labels are column 'label', and not column 'identity'" in capsys.readouterr().err


def test_labels_that_a_spreadsheet_has_touched(tmp_path, capsys):
    rows = [f"{p}_{s}.png,{p}{'.0' * bool(s)}" for p, s in GRID] + [f"0_0.png,{junk}" for junk in ("NaN", "", "-1")]
    assert contents(open_training_set(make(tmp_path, rows, above=["path,label"]))) == RIGHT
    said = capsys.readouterr().err
    assert "passed over 3 rows whose column 'label' is 'NaN' or '' or '-1'" in said
    assert "'0' and '0.0'" in said


@pytest.mark.parametrize("header", [[], ["path,identity,split"]])
def test_a_split_column(tmp_path, capsys, header):
    path = make(tmp_path, [f"{p}_{s}.png,{p},{'Test' if p > 1 else 'Train'}" for p, s in GRID], above=header)
    assert contents(open_training_set(path)) == RIGHT[:6]
    assert "passed over 6 rows" in capsys.readouterr().err
    assert contents(open_validation_set(path)) == RIGHT[6:]
    everything = write(tmp_path / "all.toml", b'path = "train.txt"\nwhere = { 3 = ["train", "test"] }')
    assert contents(open_training_set(everything)) == RIGHT


def test_query_and_gallery_rows(tmp_path):
    rows = [f"{p}_{s}.png,{p},{s},{'gallery' if s else 'query'}" for p, s in GRID]
    found = open_validation_set(make(tmp_path, rows, above=["path,pid,camid,split"]))
    assert isinstance(found, QueryGallery)
    assert found.num_queries == 4
    assert found.uses_cameras
    seen = [found.images.load(i).getpixel((0, 0))[0] for i in range(12)]
    assert seen[:4] == [0, 10, 20, 30]
    assert seen == (10 * found.identities + found.cameras).tolist()


@pytest.mark.parametrize(
    ("name", "folder"), [("train.csv", "train"), ("lists/a.txt", "image"), ("Anno/a.txt", "Img/img_align")]
)
def test_images_near_the_list(tmp_path, name, folder):
    assert contents(open_training_set(make(tmp_path, "{p}_{s} {p}", folder + "/{p}_{s}.PNG", name))) == RIGHT


def test_two_folders_with_the_same_names_are_not_chosen_between(tmp_path):
    for folder in ("cropped", "raw"):
        path = make(tmp_path, "{p}_{s}.png {p}", folder + "/{p}_{s}.png")
    text = description_of(path)
    assert "cropped" in text
    assert "raw" in text
    assert contents(open_training_set(write(tmp_path / "set.toml", text.encode()))) == RIGHT


def test_every_key_of_a_description(tmp_path):
    rows = [f"{p}{s},{p},{s},yes" for p, s in GRID] + ["0,stray,0,yes", "0,0,0,no"]
    make(tmp_path, rows, "train/{p}/00{p}{s}.png", "t.csv", ["key,who,from,good"])
    lines = ['path = "../t.csv"', 'images = "../train/{key[0]}/{key:04}.png"', 'label = "who"', "camera = 3"]
    lines += ['where = { good = "yes" }', 'skip_labels = ["stray"]']
    found = open_training_set(write(tmp_path / "sets/t.toml", "\n".join(lines).encode()))
    assert contents(found) == RIGHT
    assert found.cameras.tolist() == [s for _, s in GRID]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('lable = "a"', "no key 'lable'; use label"),
        ("label = 9", "has no column 9"),
        ("label = 0", "columns count from 1"),
        ('images = "nowhere"', "nowhere/0_0.png, which is missing"),
        ('images = "{who}.png"', "its columns are {c1}, {c2}"),
        ("where = { 2 = 7 }", "no row is left"),
        ("name_pattern = '(?P<id>.)'", "needs a group"),
    ],
)
def test_a_wrong_description(tmp_path, line, message):
    make(tmp_path, "{p}_{s}.png {p}")
    with refused(message):
        open_training_set(write(tmp_path / "set.toml", f'path = "train.txt"\n{line}'.encode()))


def test_a_long_table_is_judged_from_all_over_and_a_bad_line_is_named(tmp_path):
    rows = [f"{row}\t0_0.png\t{row // 3000}" for row in range(9000)]
    assert open_training_set(make(tmp_path, rows)).labels.tolist() == [row // 3000 for row in range(9000)]
    rows[7777] = "7777\t0_0.png"
    with refused("line 7778: .* it has 2 columns, and the others have 3"):
        open_training_set(make(tmp_path, rows))


@pytest.mark.parametrize("separator", [" ", ",", "\t", ";"])
@pytest.mark.parametrize("form", ["two lines", "folds", "flag last", "header", "no extensions", "lfw"])
def test_pairs(tmp_path, form, separator):
    stem, lines = "P{0}/P{0}_000{1}".format, []
    for a, b in PAIRS:
        same = a[0] == b[0]
        lines += {
            "two lines": [f"{stem(*each)}.png {same:d}" for each in (a, b)],
            "folds": [f"{stem(*each)}.png {same * (a[0] + 1)}" for each in (a, b)],
            "flag last": [f"{stem(*a)}.png {stem(*b)}.png {same:d}"],
            "header": [f"{a[0] % 2} {same} {stem(*a)}.png {stem(*b)}.png"],
            "no extensions": [f"{stem(*a)} {stem(*b)} {1 if same else -1}"],
            "lfw": [f"P{a[0]} {a[1]} {b[1]}" if same else f"P{a[0]} {a[1]} P{b[0]} {b[1]}"],
        }[form]
    lines = [line.replace(" ", separator) for line in ["fold is_same left right"] * (form == "header") + lines]
    path = make(tmp_path, lines, "data/North/P{p}/P{p}_000{s}.png", "txts/North/list.txt")
    found = open_validation_set(path)
    assert shades(found) == [[10 * p + s for p, s in pair] for pair in PAIRS]
    assert found.same.tolist() == [True] * 4 + [False] * 4
    with refused("holds pairs, not classes"):
        open_training_set(path)


def test_two_sorted_classes_are_not_taken_for_pairs(tmp_path):
    assert len(open_validation_set(make(tmp_path, "{p}_{s}.png {half}")).class_names) == 2


def test_a_spoilt_flag_is_named_and_an_empty_label_column_is_refused(tmp_path):
    with refused("line 2: 'n/a' is neither 1"):
        open_validation_set(make(tmp_path, [f"0_0.png,0_1.png,{flag}" for flag in (1, "n/a", 0, 1, 0)]))
    with refused("no row is left"):
        open_training_set(make(tmp_path, "id{p}/{s}.png,", "id{p}/{s}.png", above=["path,label"]))
    assert contents(open_training_set(make(tmp_path, "{p}_{s}.png,{p},", above=["image,who,"]))) == RIGHT


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ([], "{row} {p}/{s}.png"),
        (["path,camera"], "{p}/{s}.png,{s}"),
        (["mask,image,label"], "masks/{s}.png,{p}/{s}.png,{p}"),
        (["path,partition"], "{p}/{s}.png,{p}"),
        (["url,path,label"], "http://host/{s}.png,{p}/{s}.png,{p}"),
        (["image,title,label"], '{p}/{s}.png,"two\nlines",{p}'),
    ],
)
def test_columns_that_are_not_what_they_seem(tmp_path, header, row):
    assert contents(open_training_set(make(tmp_path, row, "{p}/{s}.png", "repair.csv", header))) == RIGHT


def test_the_folder_is_offered_as_the_label_and_prose_is_no_header(tmp_path):
    text = description_of(make(tmp_path, "{p}/{s}.png {s} 1{s}", "{p}/{s}.png", above=["# one image, class"]))
    assert contents(open_training_set(write(tmp_path / "set.toml", text.encode()))) == RIGHT


def test_a_split_of_ones_and_zeros_and_a_label_of_words_and_numbers(tmp_path):
    path = make(tmp_path, [f"{p}_{s}.png,{p},{int(p > 1)}" for p, s in GRID], above=["path,class,is_test"])
    assert contents(open_training_set(path)) == RIGHT[:6]
    assert contents(open_validation_set(path)) == RIGHT[6:]
    assert list(open_training_set(make(tmp_path, "{p}_{s}.png cow{half} {p}")).class_names)[::3] == ["cow0 0", "cow1 3"]


@pytest.mark.parametrize(
    ("header", "row"), [(["a,b,is_different"], "{0},{1},{2:d}"), ([], "{0}\n{1}"), ([], "{0} {1} {3:d}")]
)
def test_pairs_turned_around_or_without_flags_or_with_spaces(tmp_path, header, row):
    name = "P x{0}/P_{1}.png".format
    lines = [row.format(name(*a), name(*b), a[0] != b[0], a[0] == b[0]) for a, b in PAIRS]
    found = open_validation_set(make(tmp_path, lines, "P x{p}/P_{s}.png", "pair_list.txt", header))
    assert shades(found) == [[10 * p + s for p, s in pair] for pair in PAIRS]
    assert found.same.tolist() == [True] * 4 + [False] * 4
