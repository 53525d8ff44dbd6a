"""The engine's interface: all that jobs, the server and the commands know of a model."""

from vitpack.arrays.dtypes import Vectors
from vitpack.engine.config import EngineConfig
from vitpack.engine.features import ImageFeatures
from vitpack.engine.info import ModelIdentity, ModelInfo
from vitpack.engine.interface import BatchResult, Engine
from vitpack.engine.loading import Recipe, open_engine
from vitpack.engine.prompts import ClipLayout, expand_prompt
from vitpack.engine.scoring import label_texts
from vitpack.engine.tasks import Classify, Embed, Prepared, Task
from vitpack.inputs.batching import batches, map_ahead
from vitpack.inputs.extras import import_extra
from vitpack.inputs.images.comparing import Picture, likeliest, read_picture, same_picture
from vitpack.inputs.images.decoding import ImageLike, TooManyPixels, open_image
from vitpack.inputs.images.formats import FORMATS, cure_for, image_suffixes, looks_like_image
from vitpack.inputs.images.pages import read_pages, tiff_pages
from vitpack.inputs.parts import FileContent, Input, Modality, Part
from vitpack.inputs.pdfs import draw_pages
from vitpack.inputs.texts.placeholders import ExpandedPrompt
from vitpack.inputs.texts.preparing import TokenIds
from vitpack.inputs.texts.tokenizing import TEXT_ASPECTS
from vitpack.inputs.videos.moments import distinct_moments, frame_at
