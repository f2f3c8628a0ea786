"""The titles that are read without a description. docs/data.md lists them, and a test compares the two."""

import re

# fmt: off
IMAGES = ["path", "file", "filename", "file_name", "filepath", "file_path", "image", "img", "image_path", "img_path",
          "image_name", "image_id"]
LABELS = ["label", "identity", "id", "class", "class_id", "pid", "person", "person_id", "identity_id", "individual",
          "individual_id", "subject", "subject_id", "animal_id", "vehicle_id", "landmark_id", "product_id"]
GALLERY_LABELS = [*LABELS, "name"]  # also of strangers
FLAGS = ["label", "same", "is_same", "issame", "match", "is_match", "target", "flag", "is_different"]
CAMERAS = ["camera", "cam", "camera_id", "cam_id", "camid"]
SIGHTINGS = ["sighting", "sighting_id", "encounter", "encounter_id"]
SPLITS = ["split", "subset", "partition", "set", "phase", "original_split", "is_train", "is_test", "is_val"]
HARMLESS = ["image_id", "index", "unnamed_0", "super_class_id", "species", "dataset", "date", "time", "timestamp",
            "orientation", "viewpoint", "keypoints", "segmentation", "cluster_id", "quality", "score", "confidence",
            "width", "height", "fold", "url", "note", "notes", "comment", "comments", "remarks", "description"]
BOX, LANDMARKS = "box_xyxy", "landmarks"
SCOPES = ["dataset", "species"]  # harmless, unless a label recurs under two of their values

# Columns with these titles need a description. The titles let the refusal offer its lines.
MARKS = {"query": ["is_query", "query"], "gallery": ["is_gallery", "gallery"]}
BOXES = {  # without underscores, and after any prefix
    "x1 y1 x2 y2": ["x1 y1 x2 y2", "xmin ymin xmax ymax", "x0 y0 x1 y1", "left top right bottom"],
    "x y w h": ["x y w h", "x y width height", "left top width height", "x1 y1 w h", "x1 y1 width height"],
    "xywh": ["box"],
}
# fmt: on


def plain_title(title: str) -> str:
    """PersonID, person-id and Person Id are all person_id."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", title).lower().strip("_")


def is_listed(title: str) -> bool:
    return plain_title(title) in (*IMAGES, *LABELS, *FLAGS, *CAMERAS, *SIGHTINGS, *SPLITS, *HARMLESS, BOX, LANDMARKS)
