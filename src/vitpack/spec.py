"""Frozen descriptions of a model, and of a packed batch. Data only: nothing here computes."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from vitpack.arguments import is_integer
from vitpack.errors import InputError

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "silu"]
Precision = Literal["float32", "bfloat16", "float16", "int16", "int8", "fp8"]
Selection = Literal["all", "patches", "class", "mean"]

DEFAULT_MODEL = "google/siglip2-base-patch16-224"
MAX_PIXELS = 256_000_000
MAX_FILE_BYTES = 512_000_000


@dataclass(frozen=True, kw_only=True)
class Size:
    """An image's size in pixels. The sides are named because libraries disagree on their order."""

    width: int
    height: int

    def __post_init__(self) -> None:
        if not all(is_integer(side) and side > 0 for side in (self.width, self.height)):
            raise InputError(f"a size needs two positive whole numbers, not {self!r}")

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


@dataclass(frozen=True)
class Grid:
    """An image's extent in patches."""

    rows: int
    columns: int

    @property
    def area(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class Packing:
    """Where the items of a `[total_tokens, width]` batch lie, and what each may attend to."""

    lengths: tuple[int, ...]  # an item's rows of keys and values
    visible: tuple[int, ...]  # how many of those, from the first, take part in attention
    queries: tuple[int, ...]  # an item's rows of queries
    causal: bool = False

    @property
    def starts(self) -> list[int]:
        return list(accumulate(self.lengths, initial=0))[:-1]


@dataclass(frozen=True)
class TransformerSpec:
    width: int
    depth: int
    heads: int
    mlp_width: int
    activation: Activation
    epsilon: float
    rms_norm: bool = False
    gated: bool = False
    bias: bool = True
    qkv_bias: bool = True

    @property
    def head_width(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class Projection:
    """A linear layer after pooling. Its width comes from the weights: configs are often stale."""

    bias: bool
    optional: bool = False  # the config does not say whether the checkpoint has it


@dataclass(frozen=True)
class ImageTowerSpec:
    transformer: TransformerSpec
    patch_size: int
    positions: Literal["fixed", "resized", "rotary"]
    table_side: int = 0  # of the square table of learned positions
    rotary_theta: float = 0.0
    patch_bias: bool = True
    class_token: bool = False
    first_norm: bool = False
    final_norm: Literal["tokens", "pooled"] | None = "tokens"  # what the reference applies it to
    pooling: Literal["class", "class_normed_twice", "attention"] | None = None
    optional_head: bool = False  # the config does not say whether the checkpoint has it
    projection: Projection | None = None


@dataclass(frozen=True)
class ProjectorSpec:
    """How a VLM turns a tower's hidden states into rows for its language model, in this order."""

    layers: tuple[int, ...]
    final_norm: bool = False
    drop_first: bool = False
    average: int = 1  # the side of the squares of patches that are averaged
    norm_epsilon: float | None = None  # of an RMSNorm, where there is one
    merge: int = 0  # the side of the squares of patches that a linear layer merges, if one does
    linears: int = 1
    activation: Activation = "gelu"
    bias: bool = True
    padded: bool = False  # each image fills the patch budget, with rows from its padding token


@dataclass(frozen=True)
class PlaceholderSpec:
    """How an image appears among a prompt's token ids."""

    image_token: int | None = None
    count: int | None = None  # where it is not the number of feature rows
    row_breaks: bool = False  # Pixtral
    frame: tuple[int, int] | None = None  # Gemma 3's begin and end tokens


@dataclass(frozen=True)
class TextTowerSpec:
    transformer: TransformerSpec
    vocabulary: int
    positions: int
    causal: bool
    pooling: Literal["last", "end_token", "largest_id"]
    end_token: int | None
    projection: Projection | None
    tokenizer: Literal["clip", "siglip"]


@dataclass(frozen=True)
class Stretch:
    size: Size


@dataclass(frozen=True)
class Cover:
    """Keep the aspect ratio, and just cover `size`."""

    size: Size


@dataclass(frozen=True)
class PatchBudget:
    """Keep the aspect ratio, and fill at most `patches` patches."""

    patches: int
    patch_size: int


@dataclass(frozen=True)
class LongSideCap:
    """Shrink to fit `cap`, then round both sides up to a multiple of `unit`."""

    cap: int
    unit: int


Resize = Stretch | Cover | PatchBudget | LongSideCap


@dataclass(frozen=True)
class Preprocessing:
    resize: Resize | None
    resample: int  # Pillow's number for the filter
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rescale: float = 1 / 255
    crop: Size | None = None
    pad_to_square: bool = False


@dataclass(frozen=True)
class ModelSpec:
    family: str
    image: ImageTowerSpec | None = None
    text: TextTowerSpec | None = None
    preprocessing: Preprocessing | None = None  # the default, before the checkpoint's own settings
    projector: ProjectorSpec | None = None
    placeholders: PlaceholderSpec = PlaceholderSpec()
    scoring: Literal["sigmoid", "softmax"] | None = None
