"""The titles by which a table's columns are known."""

import re

# In order of preference, where a table has several.
LABELS = ("label", "identity", "pid", "person_id", "class", "class_id", "person", "id")
_OTHER_LABELS = re.compile(
    r"(individual|identity|person|subject|vehicle|animal|landmark|product|item|class|label|face|celeb|speaker|instance)"
    r"s?_?(id|name|label|index|idx|group|no|number)?|target|vid|name"
)
_IMAGES = re.compile(r"(image|img|file|photo|picture|pic)?_?(path|name|file|filename|id)?_?(\d|a|b|left|right)?")
_CAMERAS = re.compile(r"cam(era)?_?(id|no|number|name|index|idx)?|cid")
_SPLITS = re.compile(
    r"(\w+_)?(split|subset|partition)|set|phase|usage|evaluation_status|(is_?)?(train(ing)?|test|val(id)?)(_(img|image|set))?"
)
_FLAGS = re.compile(r"(is_?)?(same|match|genuine|positive|diff|mismatch|impost[eo]r)(_?\w+)?|flag|label|target|gt|y")
_MEASURES = re.compile(
    r"(\w+_)?(score|quality|conf|confidence|width|height|date|time|timestamp|frame|index|row|[xywh]\d?)"
)


def plain_title(title: str) -> str:
    return re.sub(r"[\W_]+", "_", title.lower()).strip("_")


def role_of(title: str) -> str | None:
    """label, image, camera, split, flag or measure."""
    title = plain_title(title)
    if title in LABELS or _OTHER_LABELS.fullmatch(title):
        return "label"
    patterns = {"camera": _CAMERAS, "split": _SPLITS, "flag": _FLAGS, "measure": _MEASURES, "image": _IMAGES}
    found = (role for role, pattern in patterns.items() if pattern.fullmatch(title))
    return next(found, None) if len(title) > 2 else None


def is_known_title(title: str) -> bool:
    return role_of(title) is not None
