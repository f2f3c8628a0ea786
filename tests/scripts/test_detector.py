"""Finding the faces of one photo, and cutting them out."""

import pickle

import numpy as np
import pytest
from helpers import refused
from photo_helpers import boxes_of, face_of, photo_with, write_detector, write_model
from PIL import Image, ImageDraw

from data.alignment import TEMPLATE, cut
from tools.detecting.detector import Detector
from tools.detecting.faces import DOUBTFUL, NO_FACE, by_prominence, find_faces

pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("fixed", [None, (256, 320)])
@pytest.mark.parametrize("kind", ["yunet", "scrfd", "scrfd with a batch"])
def test_both_decodings_give_the_box_and_the_landmarks(kind, fixed, tmp_path):
    detector = pickle.loads(pickle.dumps(Detector(write_detector(tmp_path / "d.onnx", kind, fixed))))
    found = detector(photo_with([(0, 157, 41, 100)], (301, 190)), 0.5)
    assert len(found) == 13 * 12 + (1 if kind == "yunet" else 2) * 7 * 6 + 4 * 3  # the cells' corners in that square
    landmarks = (TEMPLATE + 0.5) * 100 / 112 - 0.5 + [157, 41]
    np.testing.assert_allclose(found, [[157, 41, 257, 141, *landmarks.flatten(), 0.9]] * len(found), atol=1e-3)


@pytest.mark.parametrize(("kind", "fixed"), [("yunet", None), ("scrfd", (320, 320))])
def test_small_and_large_faces_are_each_found_once_wherever_the_tiles_end(kind, fixed, tmp_path):
    detector = Detector(write_detector(tmp_path / "d.onnx", kind, fixed))
    faces = [(0, 30 + 61 * step, 20 + 40 * (step % 3), 30) for step in range(38)]
    faces += [(1, 40, 300, 900), (2, 1150, 500, 260), (3, 1250, 1240, 50), (4, 2340, 1340, 58)]
    found = find_faces(photo_with(faces, (2400, 1400)), detector)
    gaps = np.abs(boxes_of(faces)[:, None] - found[:, :4]).max(axis=2)
    assert len(found) == len(faces)
    assert (gaps.min(axis=1) <= 1 + np.array(faces)[:, 3] / 80).all()


@pytest.mark.parametrize("side", [24, 112, 1000])
def test_a_portrait_that_is_all_face(side, tmp_path):
    detector = Detector(write_detector(tmp_path / "d.onnx", "yunet"))
    (face,) = find_faces(photo_with([(0, 0, 0, side)], (side, side)), detector)
    np.testing.assert_allclose(face[:4], [0, 0, side, side], atol=1 + side / 80)


def test_a_close_up_needs_no_image_larger_than_its_photo(tmp_path, monkeypatch):
    photo = photo_with([(0, 0, 0, 1000)], (1000, 1000))
    detector = Detector(write_detector(tmp_path / "d.onnx", "yunet"))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000 * 1000)  # as a phone's largest photos are near Pillow's limit
    (face,) = find_faces(photo, detector)
    assert np.abs(np.asarray(cut(photo, face[4:14]), float) - face_of(0)).mean() < 4


def tilted(degrees, scale, center):
    turn = scale * np.exp(1j * np.radians(degrees))
    points = (TEMPLATE @ [1, 1j] - (55.5 + 55.5j)) * turn + center
    return np.stack([points.real, points.imag], 1)


@pytest.mark.parametrize("degrees", [-25, 40])
def test_a_tilted_face_is_looked_at_upright_and_its_landmarks_are_turned_back(degrees):
    colours = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0), (0, 255, 255)])
    photo, landmarks, eye_lines = Image.new("RGB", (500, 400)), tilted(degrees, 2, 260 + 170j), []
    for point, colour in zip(landmarks, colours.tolist(), strict=True):
        ImageDraw.Draw(photo).ellipse([*(point - 9), *(point + 9)], tuple(colour))

    def dots(image, least_score):
        if image.width < 99:
            return np.zeros((0, 15))
        masks = np.abs(np.asarray(image)[None] - colours[:, None, None]).max(axis=3) < 100
        points = np.array([np.argwhere(mask).mean(0)[::-1] + 0.5 for mask in masks])
        eye_lines.append(points[1] - points[0])
        half = 1.5 * np.linalg.norm(eye_lines[-1])
        return np.array([[*(points[2] - half), *(points[2] + half), *points.flatten(), 0.9]])

    dots.hint = 0
    (face,) = find_faces(photo, dots)
    np.testing.assert_allclose(face[4:14].reshape(5, 2), landmarks, atol=1.5)
    np.testing.assert_allclose((face[:2] + face[2:4]) / 2, landmarks[2], atol=1.5)
    assert abs(eye_lines[-1][1]) < 1


@pytest.mark.parametrize(("scale", "side"), [(1.7, 112), (6.3, 112), (6.3, 224), (2, 224)])
def test_a_cut_keeps_the_detail_that_it_can_hold_and_invents_none(scale, side):
    def waves(x, y):  # in the template's coordinates; the second has a period of eight of the crop's pixels
        return 128 + 40 * np.sin(x / 7) + 40 * np.sin(y * side / 112 * np.pi / 4)

    y, x = np.mgrid[:1100, :1100]
    back = (x + 1j * y - (560 + 540j)) / (scale * np.exp(1j * np.radians(15))) + (55.5 + 55.5j)
    too_fine = 40 * np.sin(x * 2.5) if scale * 112 > 1.5 * side else 0  # sampling at points would leave it
    photo = Image.fromarray((waves(back.real, back.imag) + too_fine).round().astype(np.uint8))
    crop = cut(photo, tilted(15, scale, 560 + 540j), side)
    y, x = (np.mgrid[:side, :side] + 0.5) * 112 / side - 0.5
    assert np.abs(np.asarray(crop) - waves(x, y))[2:-2, 2:-2].mean() < 3


@pytest.mark.parametrize(
    ("faces", "first", "doubt"),
    [
        ([], None, NO_FACE),
        ([(0, 0, 0, 20)], 0, ""),
        ([(0, 10, 10, 60), (1, 300, 200, 120)], 1, ""),
        ([(0, 0, 0, 100), (1, 270, 190, 100)], 1, ""),
        ([(0, 290, 210, 60), (1, 0, 100, 200)], 1, ""),
        ([(0, 150, 190, 90), (1, 380, 190, 100)], 1, DOUBTFUL),
    ],
)
def test_the_subject_is_the_largest_and_most_central_face(faces, first, doubt):
    rows = np.pad(boxes_of(faces).reshape(-1, 4), ((0, 0), (0, 11))).astype(float)
    ordered, why = by_prominence(rows, np.array([0, 0, 640, 480]))
    assert why == doubt
    assert ordered[:1].tolist() == ([] if first is None else [rows[first].tolist()])


def test_files_that_are_no_detector(tmp_path):
    (tmp_path / "page.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    for path, words in [
        (tmp_path / "absent.onnx", "is no file"),
        (tmp_path / "page.onnx", "can't be run"),
        (write_model(tmp_path / "model.onnx"), "does not have a face detector's outputs"),
        (write_detector(tmp_path / "six.onnx", "no landmarks"), "gives no landmarks"),
    ]:
        with refused(f"--detector {path} {words}"):
            Detector(path)
