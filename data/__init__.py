"""Finding, reading, augmenting and batching images. This package knows nothing of the models or the head."""

# ruff: noqa: F401
from .builtin import builtin_training_set, builtin_validation_set
from .checks import describe_labels, label_warnings
from .columns import Columns, Kinds
from .formats.recognize import has_query_and_gallery, open_images, open_training_set, open_validation_set
from .holding_out import Split, hold_out
from .identities import Identities
from .joining import join_sets
from .loader import Batch, DamagedImages, plain_batches, training_batches
from .order import Order, Sampler
from .overlap import require_unseen
from .reading import reading
from .sampler import BatchSampler
from .sets import (
    DataError,
    Images,
    Labelled,
    Pairs,
    QueryGallery,
    Templates,
    ValidationSet,
    image_checksums,
    image_keys,
)
from .shaping import with_flipped_classes, without_small_classes
from .transforms import Augmentation
from .workers import STOP_SIGNALS, Workers
