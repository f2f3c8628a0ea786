"""Tables and lists of pairs as people publish them. Each is read rightly, or refused with a description that is."""

import os
import random
import re
import string

import pytest
from data_helpers import GRID, RIGHT, contents, described, make, offered, shades, write
from helpers import ROOT, python, refused

from data import QueryGallery, open_training_set, open_validation_set
from data.formats.tables import titles
from utils.errors import UserError

PAIRS = [((p, 0), (p, 1)) for p in range(4)] + [((p, 2), ((p + 1) % 4, 0)) for p in range(4)]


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
        ("Image Id", "{p}_{s}.png {p}"),
        ("image_id landmark_id", "{p}_{s} {p}"),
        ("photo whale", "{p}_{s}.png {p}"),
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
        ("Ada {p}/{s}.png", '{p} "Ada {p}/{s}.png"', "0"),
        ("{p}_{s}.png", "{p}_{s}.png\tperson {p}", "person 0"),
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
    ],
)
def test_cameras(tmp_path, header, row, image):
    path = make(tmp_path, row, image, above=header)
    assert contents(found := open_training_set(path)) == RIGHT
    assert found.cameras.tolist() == [s for _, s in GRID]
    assert open_validation_set(path).across_cameras


def test_a_camera_column_without_a_title_is_offered(tmp_path):
    path = make(tmp_path, "{p}_{s}.png {p} {s}")
    found = open_training_set(offered(path, "column 2 or column 3 could be the label", fill=("# camera", "camera")))
    assert contents(found) == RIGHT
    assert found.cameras.tolist() == [s for _, s in GRID]
    path = make(tmp_path, "{p}_{s}.png,{p},{s},{half}", above=["path,pid,cam,camera"])
    assert open_training_set(offered(path, "could be the camera")).cameras.tolist() == [s for _, s in GRID]


@pytest.mark.parametrize(
    ("header", "row", "cause"),
    [
        ("", "{p}/{s}.png, {p}, {half}", "column 2 or column 3 could be the label"),
        ("", "1 {p}/{s}.png {p}", "a name with spaces needs quotes"),
        ("", "{row} {p} {p}/{s}.png 0.9{s}", "could be the label"),
        ("", "{row} {p}/{s}.png", "no class has two images.*second file.*own-table.md"),
        ("file,whale,pod", "{p}/{s}.png,{p},{half}", "'whale' or column 'pod'"),
        ("file,class,animal_id", "{p}/{s}.png,{half},{p}", "'animal_id' or column 'class'"),
        ("id,path,individual_id", "{row},{p}/{s}.png,{p}", "'individual_id' or column 'id'"),
        ("path,label,weather", "{p}/{s}.png,{p},{s}", "'label' or column 'weather'"),
        ("path,camera", "{p}/{s}.png,{s}", "no column is the label"),
        ("path,species", "{p}/{s}.png,kind{half}", "no column is the label"),
        ("path,whale", "{p}/{s}.png,{p}", "column 'whale' could be the label"),
        ("mask,image,label", "masks/{s}.png,{p}/{s}.png,{p}", "2 columns name images"),
    ],
)
def test_an_open_label_is_refused_with_a_description_that_works_anywhere(tmp_path, header, row, cause):
    path = make(tmp_path, row, "{p}/{s}.png", above=[header])
    assert contents(open_training_set(offered(path, cause))) == RIGHT


@pytest.mark.parametrize(
    ("row", "cause", "fill"),
    [
        ("{p}_{s}.png {p}", "is missing from its folder", ("FOLDER", "a/b/c")),
        ("{p}_{s} {p}", "no column names images.*own-table.md", ("FOLDER/{c1}.jpg", "a/b/c/{c1}.png")),
    ],
)
def test_images_that_are_far_away_are_asked_for(tmp_path, row, cause, fill):
    path = make(tmp_path, row, "a/b/c/{p}_{s}.png")
    assert contents(open_training_set(offered(path, cause, fill=fill))) == RIGHT


@pytest.mark.parametrize("row", ["1\t{p}_{s}.png\t{p}", "{row}\t{p}\t{p}_{s}.png"], ids=["InsightFace", "MXNet"])
def test_an_lst(tmp_path, row):
    assert contents(open_training_set(make(tmp_path, row, name="train.lst"))) == RIGHT


def test_the_docs_list_the_titles_that_are_read():
    page = (ROOT / "docs/data.md").read_text().split("| Column | Its titles |")[1].split("\n\n")[0]
    listed = [re.findall(r"`(\w+)`", line.split("|")[2]) for line in page.splitlines()[2:]]
    assert listed == [titles.LABELS, titles.FLAGS, titles.CAMERAS, titles.SIGHTINGS, titles.SPLITS, titles.HARMLESS]


READ_RIGHTLY = [
    ("t.csv", "path,label", "{p}_{s}.png,{p}"),
    ("t.csv", "Image,Id", "{p}_{s}.png,{p}"),
    ("t.csv", "photo,whale", "{p}_{s}.png,{p}"),
    ("t.csv", "image_id,landmark_id", "{p}_{s},{p}"),
    ("t.csv", "image,species,individual_id,camera", "{p}_{s}.png,{half},{p},{s}"),
    ("t.csv", "identity,path,split", "{p},{p}_{s}.png,{part}"),
    ("t.csv", "img1,img2,same", "{p}_0.png,{half}_{s}.png,{same}"),
    ("t.csv", "", "{p}_{s}.png,{p}"),
    ("t.lst", "", "{p},{p}_{s}.png"),
    ("t.lst", "", "{row},{p},{p}_{s}.png"),
    ("t.csv", "", "{p}_0.png,{half}_{s}.png,{same}"),
]


def test_one_more_column_never_gives_another_set(tmp_path):
    def outcome(name, rows):
        path, results = write(tmp_path / name, "\n".join(map(",".join, rows)).encode()), []
        for open_set in (open_training_set, open_validation_set):
            try:
                found = open_set(path)
            except UserError:
                results.append(None)
                continue
            answers = (found.pairs, found.same) if hasattr(found, "pairs") else (found.labels, found.class_names)
            results.append([list(found.images.paths), *(list(map(str, each)) for each in answers)])
        return results

    def word():
        return "".join(draw.choices(string.ascii_letters, k=draw.randint(1, 8)))

    make(tmp_path, [])
    draw, same, refusals = random.Random(0), 0, 0
    known = [*titles.IMAGES, *titles.LABELS, *titles.FLAGS, *titles.CAMERAS, *titles.SPLITS, *titles.HARMLESS]
    known += ["is_query", "gallery", "bbox", "x", "same_gender", "masked_image", "folder", ""]
    for _ in range(400):
        name, header, row = draw.choice(READ_RIGHTLY)
        values = [
            {"p": p, "s": s, "half": p // 2, "same": int(p == 0), "part": "test" if p > 1 else "train"} for p, s in GRID
        ]
        rows = [row.format(row=number, **each).split(",") for number, each in enumerate(values)]
        title = draw.choice([word(), draw.choice(known)])
        title = word() if title in titles.IMAGES and "image_id" in header else title  # a path outranks an image_id
        choices = draw.choice(
            [
                [word()], [word(), word()], [word() for _ in range(99)], ["0", "1"], ["True", "False", ""], [""],
                list(map(str, range(5))), [str(draw.random()) for _ in range(99)], ['"[1, 2, 9, 5]"'],
                [f"{p}_{s}.png" for p, s in GRID], [f"{p}_{s}" for p, s in GRID], ["tr", "te"],
                ["tr", "te"] if title in titles.SPLITS else ["train", "test"],  # which would say so in so many words
            ]
        )  # fmt: skip
        cells = [title] * bool(header) + draw.choices(choices, k=len(rows))
        rows, place = [header.split(",")] * bool(header) + rows, draw.randint(0, len(rows[0]))
        before = outcome(name, rows)
        wider = [[*row[:place], cell, *row[place:]] for row, cell in zip(rows, cells, strict=True)]
        assert before[1] is not None
        for right, found in zip(before, outcome(name, wider), strict=True):
            assert found in (right, None), wider
            same, refusals = same + (found is not None), refusals + (found is None)
    assert same > 50
    assert refusals > 100


def test_labels_that_a_spreadsheet_has_touched(tmp_path, capsys):
    rows = [f"{p}_{s}.png,{p}{'.0' * bool(s)}" for p, s in GRID] + [f"0_0.png,{junk}" for junk in ("NaN", "", "-1")]
    assert contents(open_training_set(make(tmp_path, rows, above=["path,label"]))) == RIGHT
    said = capsys.readouterr().err
    assert "passed over 3 rows whose column 'label' is 'NaN' or '' or '-1'" in said
    assert "'0' and '0.0'" in said


@pytest.mark.parametrize(("one", "other"), [("Zoë B", "Zoe\u0308 B"), ("Zoë B", "Zoë\xa0B"), ("7", "\uff17")])
def test_one_label_in_two_unicode_forms(tmp_path, one, other):
    found = open_training_set(make(tmp_path, [f"0_0.png,{one}", f"0_1.png,{other}", "1_0.png,x²"]))
    assert found.labels.tolist() == [0, 0, 1]
    assert found.class_names[1] == "x²"


@pytest.mark.parametrize("header", ["", "path,identity,split", "path,identity,use", "path,identity,dataset"])
def test_a_split_column(tmp_path, capsys, header):
    path = make(tmp_path, [f"{p}_{s}.png,{p},{'Test' if p > 1 else 'Train'}" for p, s in GRID], above=[header])
    path = path if "split" in header else offered(path, "could be the label")
    assert contents(open_training_set(path)) == RIGHT[:6]
    assert "passed over 6 rows" in capsys.readouterr().err
    assert contents(open_validation_set(path)) == RIGHT[6:]
    everything = write(tmp_path / "all.toml", b'path = "train.txt"\nwhere = { 3 = ["train", "test"] }')
    assert contents(open_training_set(everything)) == RIGHT


@pytest.mark.parametrize(
    ("title", "words", "fill"),
    [
        ("split", ("tr", "te"), ('"te", "tr"', '"tr"')),
        ("is_test", ("0", "1"), ('"0", "1"', "0")),
        ("subset", ("train", "holdout"), ('"holdout", ', "")),
        ("split", ("", "test"), (', "test"', "")),
    ],
)
@pytest.mark.parametrize("lines", [[], ['label = "label"']], ids=["bare", "with its label"])
def test_a_split_in_other_words_is_asked_for(tmp_path, title, words, fill, lines):
    path = make(tmp_path, [f"{p}_{s}.png,{p},{words[p > 1]}" for p, s in GRID], above=[f"path,label,{title}"])
    path = offered(described(path, *lines), "does not say which rows are for training", fill=fill)
    assert contents(open_training_set(path)) == RIGHT[:6]


def test_a_table_of_test_rows_alone_is_not_trained_on_unasked(tmp_path):
    path = make(tmp_path, "{p}_{s}.png,{p},test", above=["path,label,split"])
    assert contents(open_validation_set(path)) == RIGHT
    assert contents(open_training_set(offered(path, "does not say which rows are for training"))) == RIGHT


def test_the_names_are_offered_where_there_is_neither_a_label_nor_a_folder(tmp_path):
    for row, header, cause in [("{row} {p}_{s}.png", "", "no class has two"), ("{p}_{s}.png", "path", "no column")]:
        assert contents(open_training_set(offered(make(tmp_path, row, above=[header]), cause))) == RIGHT


@pytest.mark.parametrize("separator", ["\t", ",", " "])
@pytest.mark.parametrize("last", [3, 9])
def test_rows_between_two_ditto_marks_are_not_lost(tmp_path, separator, last):
    rows = [separator.join([f"{p}_{s}.png", str(p), '"' if 3 * p + s in (2, last) else "x"]) for p, s in GRID]
    with refused(f"lines 4 to {last + 2} look like rows"):
        open_training_set(make(tmp_path, rows, above=[separator.join(["path", "label", "notes"])]))


def test_a_word_far_down_a_split_column_counts(tmp_path):
    rows = ["0_0.png,0,train"] * 3000 + ["1_0.png,1,holdout"]
    with refused("does not say which rows"):
        open_training_set(make(tmp_path, rows, above=["path,label,split"]))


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
    path = offered(path, "2 folders near it")
    assert "cropped" in path.read_text()
    assert "raw" in path.read_text()
    assert contents(open_training_set(path)) == RIGHT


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
        ('images = "{who}.png"', "has no column 'who', or several; choose from 1, 2"),
        ('images = "{c1[99]}.png"', "the template in images fails"),
        ('images = "images/{}"', "it names no column"),
        ("box = { x = 1, y = 2 }", "box needs a column for each"),
        ("query = { 2 = 0 }", "query and gallery go together"),
        ('query = "a"\ngallery = "b"', "each is written as query = { split"),
        ('columns = ["age"]', "has no column 'age'"),
        ("where = { 2 = 7 }", "no row is left"),
        ("name_pattern = '(?P<id>.)'", "needs a group"),
    ],
)
def test_a_wrong_description(tmp_path, line, message):
    make(tmp_path, "{p}_{s}.png {p}")
    with refused(message):
        open_training_set(write(tmp_path / "set.toml", f'path = "train.txt"\n{line}'.encode()))


def test_a_bad_line_of_a_long_table_is_named(tmp_path):
    rows = [f"{row}\t0_0.png\t{row // 3000}" for row in range(9000)]
    path = make(tmp_path, rows, above=["index\tpath\tlabel"])
    assert open_training_set(path).labels.tolist() == [row // 3000 for row in range(9000)]
    for rows[7777], message in [
        ("7777\t0_0.png", "line 7779: .* it has 2 columns, and the others have 3"),
        ("7777\tTotal\t1", "line 7779: 'Total' names no image"),
        ('7777\t0_0.png\t"Ada', "after line 7778: unexpected end of data; mend the next row's quotes"),
    ]:
        with refused(message):
            open_training_set(make(tmp_path, rows, above=["index\tpath\tlabel"]))


@pytest.mark.parametrize("encoding", ["windows-1252", "gbk", "utf-16", "utf-16-le", "shift_jis"])
@pytest.mark.parametrize("rows_before", [0, 5000])
def test_another_encoding_is_refused_with_a_description_that_names_it(tmp_path, encoding, rows_before):
    path, name = make(tmp_path, []), "Zoë’s" if "1252" in encoding else "李"  # noqa: RUF001
    path.write_bytes(("0_0.png a\n" * rows_before + f"0_1.png {name}\n0_2.png {name}\n").encode(encoding))
    description = offered(path, "is not text in UTF-8", fill=('"windows-1252"', f'"{encoding}"'))
    assert contents(open_training_set(description))[-2:] == [(name, 1), (name, 2)]
    with refused("is not text in ansi"):
        open_training_set(described(path, 'encoding = "ansi"'))


def test_a_locale_that_lacks_a_label_s_letters_is_named_in_one_line(flags, tmp_path):
    flags[flags.index("--data_path") + 1] = make(tmp_path, "{p}_{s}.png Zoë{p}")
    command = ["train.py", *flags, "--max_steps", 0]
    output = python(*command, status=1, env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"})
    assert re.fullmatch(r"error: the locale's encoding, ascii, can't hold .*'Zo.*: set PYTHONUTF8=1\n", output)
    assert "'Zoë0'" in python(*command, env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "1"})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.xml", '<?xml version="1.0" encoding="gb2312" ?>\n<Item imageName="0_0.png" vehicleID="李" />'),
        ("a.txt", '<Items>\n<Item imageName="0_0.png" vehicleID="1" />'),
        ("a.txt", '[\n{"path": "0_0.png", "label": 1}]'),
        ("a.JSON", '{"0_0.png": 1}'),
    ],
)
def test_other_formats_point_to_the_page(tmp_path, name, text):
    with refused("which is not read: write a CSV as docs/own-table.md shows"):
        open_training_set(write(tmp_path / name, text.encode("gbk")))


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


def test_two_sorted_classes_are_not_taken_for_pairs_nor_pairs_for_classes(tmp_path):
    path = make(tmp_path, "{p}_{s}.png {half}")
    assert len(open_training_set(offered(path, "pairs of two lines each")).class_names) == 2
    assert len(open_validation_set(offered(path, "pairs of two lines each", open_validation_set)).class_names) == 2
    assert open_validation_set(path.rename(tmp_path / "pairs.txt")).same.tolist() == [False] * 3 + [True] * 3


@pytest.mark.parametrize("header", ["img1,img2,label,same_gender", "a,b,same,match", ""])
def test_a_second_flag_is_asked_about(tmp_path, header):
    rows = [f"{a[0]}_{a[1]}.png,{b[0]}_{b[1]}.png,{a[0] == b[0]:d},{a[0] % 2}" for a, b in PAIRS]
    path = offered(make(tmp_path, rows, above=[header]), "could be the label", open_validation_set)
    assert open_validation_set(path).same.tolist() == [True] * 4 + [False] * 4


def test_a_spoilt_flag_is_named_and_an_empty_label_column_is_refused(tmp_path):
    with refused("line 2: 'n/a' is neither 1"):
        open_validation_set(make(tmp_path, [f"0_0.png,0_1.png,{flag}" for flag in (1, "n/a", 0, 1, 0)]))
    with refused("no row is left"):
        open_training_set(make(tmp_path, "id{p}/{s}.png,", "id{p}/{s}.png", above=["path,label"]))
    assert contents(open_training_set(make(tmp_path, "{p}_{s}.png,{p},", above=["image,label,"]))) == RIGHT


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ([",path,label"], "{row},{p}/{s}.png,{p}"),
        (["Unnamed: 0,FileName,PersonID"], "{row},{p}/{s}.png,{p}"),
        (["url,path,label"], "http://host/{s}.png,{p}/{s}.png,{p}"),
        (["image,notes,label"], '{p}/{s}.png,"two\nlines",{p}'),
    ],
)
def test_columns_that_are_not_what_they_seem(tmp_path, header, row):
    assert contents(open_training_set(make(tmp_path, row, "{p}/{s}.png", "repair.csv", header))) == RIGHT


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (["a,b,is_different"], "{0},{1},{2:d}"),
        ([], "{0},{1},{3:.2E}"),
        ([], "{0}\n{1}"),
        ([], '"{0}" "{1}" {3:d}'),
        (["image,masked_image,label"], "{0},{1},{3:d}"),
    ],
)
def test_pairs_turned_around_or_without_flags_or_with_spaces(tmp_path, header, row):
    name = "P x{0}/P_{1}.png".format
    lines = [row.format(name(*a), name(*b), a[0] != b[0], a[0] == b[0]) for a, b in PAIRS]
    found = open_validation_set(make(tmp_path, lines, "P x{p}/P_{s}.png", "pair_list.txt", header))
    assert shades(found) == [[10 * p + s for p, s in pair] for pair in PAIRS]
    assert found.same.tolist() == [True] * 4 + [False] * 4
