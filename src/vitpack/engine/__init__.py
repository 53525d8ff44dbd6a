"""The engine's interface: all that the bulk job, the server and the commands know of a model."""

from vitpack.backends.hardware import usable_cores, usable_memory
from vitpack.engine.info import ModelInfo
from vitpack.engine.interface import Done, Engine
from vitpack.engine.loading import open_engine
from vitpack.engine.results import Vectors, finish_vectors, require_finite
from vitpack.engine.scoring import label_texts
from vitpack.engine.tasks import EmbedImages, EmbedTexts, ImageFeatures, Item, Task
from vitpack.inputs.batching import batches, map_ahead
from vitpack.inputs.comparing import Picture, likeliest, read_picture, same_picture
from vitpack.inputs.decoding import ImageLike, TooManyPixels, open_image
from vitpack.inputs.formats import FORMATS, cure_for, image_suffixes, looks_like_image
from vitpack.inputs.texts import TokenIds

__all__ = [
    "FORMATS",
    "Done",
    "EmbedImages",
    "EmbedTexts",
    "Engine",
    "ImageFeatures",
    "ImageLike",
    "Item",
    "ModelInfo",
    "Picture",
    "Task",
    "TokenIds",
    "TooManyPixels",
    "Vectors",
    "batches",
    "cure_for",
    "finish_vectors",
    "image_suffixes",
    "label_texts",
    "likeliest",
    "looks_like_image",
    "map_ahead",
    "open_engine",
    "open_image",
    "read_picture",
    "require_finite",
    "same_picture",
    "usable_cores",
    "usable_memory",
]
