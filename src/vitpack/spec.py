"""Frozen descriptions of a model, and of a packed batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal

from vitpack.arguments import is_integer
from vitpack.errors import Fault, InputError

LayerKind = Literal["attention", "output", "down", "first_block", "last_mlp"]
Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "silu"]
Precision = Literal["float32", "bfloat16", "float16", "int16", "int8", "fp8"]
Interpolation = Literal[
    "bicubic", "antialiased bicubic", "bilinear", "antialiased bilinear", "aligned bilinear"
]
Selection = Literal["all", "patches", "class", "mean"]
# sentence-transformers' modes, in its order; and the mean without class and register tokens.
PoolingMode = Literal[
    "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", "patches"
]
Cleaning = Literal["whitespace", "lower", "canonicalize"]

DEFAULT_MODEL = "google/siglip2-base-patch16-224"
COPY_SCORE = 0.65  # the least cosine at which two rows have their pixels compared
SIMILAR_SCORE = 0.9
TEXT_WEIGHT = 1.5  # of a text beside a picture in a query; see benchmarks/text_weight.py
MAX_PIXELS = 256_000_000
MAX_FILE_BYTES = 512_000_000
MAX_PAGES = 10_000
MAX_VIDEO_SECONDS = 24 * 3600
MAX_VIDEO_FRAMES = 10_000_000  # that are decoded
MAX_VIDEO_SAMPLES = 100_000
MAX_CLIP_FRAMES = 768  # that a model takes as one clip
MAX_FRAME_PIXELS = 8192 * 8192


@dataclass(frozen=True)
class DecodeSettings:
    max_pixels: int = MAX_PIXELS
    max_bytes: int = MAX_FILE_BYTES
    fast: bool = False  # decode large JPEGs at a reduced scale
    color_profiles: bool = True  # convert to sRGB, tone-map HDR, stretch deep grey

    def check_file_size(self, name: str, size: int) -> None:
        if size == 0:
            raise InputError(f"{name} is empty", kind=Fault.EMPTY)
        if size > self.max_bytes:
            raise InputError(
                f"{name} has {size / 1e6:g} MB, over the limit of {self.max_bytes / 1e6:g} MB; "
                "shrink it or raise the limit",
                kind=Fault.TOO_LARGE,
            )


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
class Tiles:
    """How an image was cut into tiles of one size, which go through the tower as separate items."""

    grid: Grid = Grid(1, 1)
    overview: bool = False  # whether the whole image, shrunk, is one more tile
    image: Size | None = None  # the size before any resizing

    @property
    def count(self) -> int:
        return self.grid.area + self.overview


WHOLE = Tiles()


@dataclass(frozen=True)
class Extent:
    """An image's tiles, and the patches or feature rows of each."""

    grid: Grid
    tiles: Tiles = WHOLE

    @property
    def area(self) -> int:
        return self.tiles.count * self.grid.area

    @property
    def thw(self) -> tuple[int, int, int]:
        return self.tiles.count, self.grid.rows, self.grid.columns


@dataclass(frozen=True)
class Packing:
    """Where the items of a `[total_tokens, width]` batch lie, and what each may attend to."""

    lengths: tuple[int, ...]  # an item's rows of keys and values
    kv_lengths: tuple[int, ...]  # how many of those rows, from the first, can be attended to
    queries: tuple[int, ...]  # an item's rows of queries
    causal: bool = False
    window: int = 0  # if not 0, a query sees only this many keys to each side
    biased: bool = False  # attention adds a bias by distance

    @classmethod
    def of(cls, layouts: "Sequence[Layout]") -> "Packing":
        lengths = tuple(layout.rows for layout in layouts)
        return cls(lengths, tuple(layout.rows - layout.padding for layout in layouts), lengths)

    @property
    def starts(self) -> list[int]:
        return list(accumulate(self.lengths, initial=0))[:-1]


@dataclass(frozen=True)
class Heads:
    """The shape of one block's attention."""

    head_dim: int
    kv_heads: int
    window: int = 0  # if not 0, a token sees only this many to each side
    theta: float = 0  # the base of a text's rotary positions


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
    without_bias: tuple[str, ...] = ()  # the layers with no bias: q, k, v, output or mlp
    layer_scale: bool = False  # both branches of a block end in a learned scale for each channel
    qk_norm: bool = False  # RMSNorm over all heads of the queries, and of the keys
    keep_16bit: tuple[LayerKind, ...] = ()  # those that 8 bits would harm
    full_attention: tuple[int, ...] = ()  # the blocks that see a whole image, if others see windows
    block_heads: tuple[Heads, ...] = ()  # for each block, unless all simply divide the width
    head_norms: tuple[str, ...] = ()  # RMSNorm for each head of q and k, and perhaps of v
    attention_scale: float | None = None  # None: one over the square root of `head_dim`
    branch_norms: bool = False  # each branch ends in a norm, before it joins the stream
    clipped: bool = False  # each linear layer has bounds for its inputs and its outputs
    layer_input_width: int = 0  # of a third branch, which the first block's input gates
    post_norm: bool = False  # the stream is normalised after each branch, and not for its input
    distance_buckets: int = 0  # of a learned bias on the attention scores, which all blocks share

    @property
    def head_dim(self) -> int:
        return self.heads_of(0).head_dim

    def heads_of(self, block: int) -> Heads:
        usual = Heads(self.width // self.heads, self.heads)
        return self.block_heads[block] if self.block_heads else usual

    def operations(self, tokens: int) -> int:
        """The multiplications and additions of the blocks' matmuls, for one item."""
        products = (2 + self.gated) * self.mlp_width + 3 * self.layer_input_width
        products *= self.depth * self.width
        for heads in map(self.heads_of, range(self.depth)):
            keys = min(tokens, 2 * heads.window + 1) if heads.window else tokens
            products += 2 * heads.head_dim * (self.heads + heads.kv_heads) * self.width
            products += 2 * heads.head_dim * self.heads * keys
        return 2 * tokens * products


@dataclass(frozen=True)
class Projection:
    """A linear layer after pooling."""

    bias: bool
    optional: bool = False  # the config does not say whether the checkpoint has it
    width: int = 0  # resolved from the weights, since configs are often stale


@dataclass(frozen=True)
class LearnedPositions:
    """A square table, which is resized for any other grid."""

    side: int
    resize: Interpolation = "bicubic"
    any_grid: bool = False  # whether the tower was trained on other grids than the table's


@dataclass(frozen=True)
class RotaryPositions:
    """The first half of the angles turns with a patch's row, and the second with its column."""

    theta: float
    staggered: bool = False  # the columns' frequencies lie between the rows'
    centred: bool = False  # each axis spans one turn either way, however long it is
    origin: int = 0  # the first patch's coordinates; a class token's are 0
    span: int = 0  # if set, any grid's coordinates are scaled to those of a square with this side


@dataclass(frozen=True)
class ClassTokenPooling:
    norms: int = 1  # how often the final norm is applied


@dataclass(frozen=True)
class MeanPooling:
    """Averages the patch tokens."""

    norm_last: bool  # the final norm takes the mean, and not each patch


@dataclass(frozen=True)
class AttentionPooling:
    optional: bool = False  # the config does not say whether the checkpoint has it
    heads: int = 0  # 0 here and below means the same as in the blocks
    mlp_width: int = 0


@dataclass(frozen=True)
class TokenPooling:
    """Several summaries of the last hidden state, side by side."""

    modes: tuple[PoolingMode, ...]
    normed: bool = True  # whether the final norm comes first


Pooling = ClassTokenPooling | MeanPooling | AttentionPooling | TokenPooling


@dataclass(frozen=True)
class ClassifierSpec:
    pooling: TokenPooling | None  # of the head's input, unless that is the tower's own vector
    labels: tuple[tuple[int, str], ...]  # those that the config names, each with its column
    problem_type: str | None


@dataclass(frozen=True)
class ImageTowerSpec:
    transformer: TransformerSpec
    patch_size: int
    positions: LearnedPositions | None
    rotary: RotaryPositions | None = None
    axis_positions: int = 0  # the rows of two learned tables, for a patch's column and its row
    window: int = 0  # the side of an attention window, in patches
    centres_pixels: bool = False  # the tower itself maps 0..1 to -1..1
    frames_per_patch: int = 1  # of a video
    patch_bias: bool = True
    class_token: bool = False
    registers: int = 0
    first_norm: bool = False
    final_norm: Literal["tokens", "pooled"] | None = "tokens"  # what the reference applies it to
    pooling: Pooling | None = None
    projection: Projection | None = None

    @property
    def prefix(self) -> int:
        return self.class_token + self.registers

    @property
    def pooled_width(self) -> int:
        count = len(self.pooling.modes) if isinstance(self.pooling, TokenPooling) else 1
        return self.projection.width if self.projection else count * self.transformer.width


@dataclass(frozen=True)
class Layout:
    """One image's or tile's rows: prefix tokens, then its patches row by row, then padding."""

    grid: Grid
    prefix: int = 0
    padding: int = 0

    @property
    def rows(self) -> int:
        return self.prefix + self.grid.area + self.padding


@dataclass(frozen=True)
class Step:
    """One step of a projector."""

    def output(self, layout: Layout) -> Layout:
        return layout


@dataclass(frozen=True)
class DropFirstRow(Step):
    def output(self, layout: Layout) -> Layout:
        if layout.prefix:
            return replace(layout, prefix=layout.prefix - 1)
        return replace(layout, grid=Grid(1, layout.grid.area - 1))


@dataclass(frozen=True)
class JoinSquares(Step):
    side: int

    def output(self, layout: Layout) -> Layout:
        return Layout(Grid(layout.grid.rows // self.side, layout.grid.columns // self.side))


@dataclass(frozen=True)
class AveragePool(JoinSquares):
    """Patches beyond the last whole square fall off."""


@dataclass(frozen=True)
class MergePatches(JoinSquares):
    """A square's patches side by side, channel by channel. The grid must be whole squares."""


@dataclass(frozen=True)
class PixelShuffle(MergePatches):
    """Puts a square's patches side by side, each with its channels together."""


@dataclass(frozen=True)
class Standardize(Step):
    """Multiplies by `gain`; then, if it has a name, shifts and scales each channel."""

    gain: float
    name: str | None


@dataclass(frozen=True)
class Normalize(Step):
    name: str | None  # None: an RMSNorm with no weight
    epsilon: float
    rms: bool = False


@dataclass(frozen=True)
class Linear(Step):
    name: str
    bias: bool = True
    activation: Activation | None = None


@dataclass(frozen=True)
class PadToBudget(Step):
    """Repeats a padding token, which has gone through the tower, up to the budget of patches."""

    patches: int = 0  # resolved from the preprocessing

    def output(self, layout: Layout) -> Layout:
        return replace(layout, padding=self.patches - layout.grid.area if layout.padding else 0)


@dataclass(frozen=True)
class Stitching:
    """LLaVA-NeXT's layout: the overview, then all tiles as one map, a newline after each row."""

    most_tiles: int | None = None  # a map much larger than this many tiles is shrunk


@dataclass(frozen=True)
class ProjectorSpec:
    """How a VLM turns a tower's hidden states into rows for its language model."""

    layers: tuple[int, ...]
    steps: tuple[Step, ...]
    final_norm: bool = False
    # For DeepStack: each projects one of the last `layers`, and the outputs go side by side.
    branches: tuple[tuple[Step, ...], ...] = ()
    stitching: Stitching | None = None

    def output(self, layout: Layout) -> Layout:
        for step in self.steps:
            layout = step.output(layout)
        return layout


@dataclass(frozen=True)
class PlaceholderSpec:
    """How an image appears among a prompt's token ids."""

    image_token: int | None = None
    count: int | None = None  # placeholders for an image, if not one for each feature row
    row_breaks: bool = False  # Pixtral
    frame: tuple[int, int] | None = None  # Gemma's begin and end tokens
    blank_lines: bool = False  # Gemma 3 has one on each side of the frame
    tags: tuple[str, str] | None = None  # the texts before and after an image
    tile_tags: bool = False  # Idefics3 names each tile
    tiled_only_alone: bool = False  # OneVision does not tile where a prompt has several images


@dataclass(frozen=True)
class OpenClipTokenizer:
    built_in: bool  # open_clip's own BPE; otherwise whichever the checkpoint's files describe
    cleaning: Cleaning
    strips_separator: bool = False  # CLIPA has padding in place of the end token


@dataclass(frozen=True)
class BertTokenizer:
    """Whichever the checkpoint's files describe, on texts as they are."""

    usual_class: str  # for files that name none
    lower_case: bool = False  # whatever the files say


@dataclass(frozen=True)
class ChatFrame:
    """What a chat template writes around an item. The prompt is its system message."""

    before_prompt: str = ""
    after_prompt: str = ""
    without_prompt: str = ""
    closing: str = ""
    opens_answer: bool = False  # whether that begins the assistant's turn

    def opening(self, prompt: str) -> str:
        return self.before_prompt + prompt + self.after_prompt if prompt else self.without_prompt


@dataclass(frozen=True)
class DecoderTokenizer:
    """As tokenizer.json describes it."""

    # Set if items go through the chat template: what that writes for an image, and for a video.
    chat_marks: tuple[str, str] | None = None


@dataclass(frozen=True)
class BertEmbedding:
    """The rows of a token, its position and its type are added, and then normalised."""

    positions: int  # the rows of that table
    types: int
    # RoBERTa's: it has the position of its own id, and other tokens count from the next.
    padding_token: int | None = None
    masks_padding: bool = False  # that token needs no attention mask

    @property
    def first_position(self) -> int:
        return 0 if self.padding_token is None else self.padding_token + 1


@dataclass(frozen=True)
class HiddenLayer:
    """A linear layer between pooling and the projection."""

    activation: Literal["tanh", "relu", "gelu"]
    bias: bool = True


TokenizerSpec = (
    Literal["clip", "siglip", "gemma"] | OpenClipTokenizer | BertTokenizer | DecoderTokenizer
)


@dataclass(frozen=True)
class TextTowerSpec:
    transformer: TransformerSpec
    vocabulary: int
    positions: int
    causal: bool
    # "tokenizers_end" is for a config whose own end token cannot be trusted.
    pooling: Literal["last", "end_token", "tokenizers_end", "largest_id"] | TokenPooling
    end_token: int | None
    projection: Projection | None
    tokenizer: TokenizerSpec
    token_scale: float = 1  # multiplies the rows of the token table
    # Ids that mark the place of other media, and the id whose row they take in a plain text.
    markers: tuple[int, ...] = ()
    blank_token: int = 0
    embedding: BertEmbedding | None = None
    hidden_layer: HiddenLayer | None = None
    pools_prompt: bool = True
    chat: ChatFrame | None = None
    # Set if an image's tokens are placed by row and column: how many frequencies follow each.
    grid_frequencies: tuple[int, int] | None = None

    @property
    def is_padded(self) -> bool:
        """Whether it was trained on texts that were padded to all its positions, with no mask."""
        return not isinstance(self.pooling, TokenPooling)

    @property
    def pooled_width(self) -> int:
        count = len(self.pooling.modes) if isinstance(self.pooling, TokenPooling) else 1
        return self.projection.width if self.projection else count * self.transformer.width

    @property
    def is_rotary(self) -> bool:
        return bool(self.transformer.heads_of(0).theta)


@dataclass(frozen=True)
class Stretch:
    size: Size


@dataclass(frozen=True)
class ResizeShortestEdge:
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


@dataclass(frozen=True)
class AreaBounds:
    """Round both sides to multiples of `unit`, and keep the pixels between two bounds."""

    least: int
    most: int
    unit: int


@dataclass(frozen=True)
class TokenBudget:
    """Keep the aspect ratio, and fill at most `tokens` squares with a side of `unit`."""

    tokens: int
    unit: int


Resize = Stretch | ResizeShortestEdge | PatchBudget | LongSideCap | AreaBounds | TokenBudget


@dataclass(frozen=True)
class LongSideTiling:
    """Bring the long side to `long_side`, then stretch to whole tiles. The overview comes last."""

    long_side: int | None
    split: bool = True  # without it, stretch to one tile


@dataclass(frozen=True)
class AspectTiling:
    """Stretch to the grid of tiles nearest in shape. The overview comes last."""

    least: int
    most: int


@dataclass(frozen=True)
class CanvasTiling:
    """Fit on the best of some canvases, on black. The overview comes first."""

    canvases: tuple[Size, ...]


Tiling = LongSideTiling | AspectTiling | CanvasTiling


@dataclass(frozen=True)
class Preprocessing:
    resize: Resize | None
    resample: int  # Pillow's number for the filter
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rescale: float = 1 / 255
    crop: Size | None = None
    pad_to_square: bool = False
    tiling: Tiling | None = None  # with it, `resize` stretches to the size of a tile
    rounds: bool = True  # whether resized pixels are rounded to 8 bits
    crop_to_even: bool = False  # a margin that ends in half a pixel is rounded to even, not down


@dataclass(frozen=True)
class ClipPrompt:
    """The text that takes the place of `marker`, which a chat template writes for a clip."""

    marker: str
    slot: str  # stands for one row of features
    moment: str = "{slots}"  # repeats
    stamp: str = ""  # before each moment; it can have its time, as {seconds} or {clock}
    before: str = ""  # it can have the {count} of frames in words, and the {duration}
    after: str = ""


FrameSampling = Literal["whole_patches", "end_to_end", "without_ends", "at_rate"]


@dataclass(frozen=True)
class VideoSpec:
    """How a model takes a clip."""

    sampling: FrameSampling
    prompt: ClipPrompt
    preprocessing: Preprocessing  # of each frame
    fps: float
    most_frames: int
    least_frames: int = 1
    bounds_whole_clip: bool = False  # the bounds on area are for all frames together
    num_frames_is_most: bool = False  # what that key of its processor's config means


@dataclass(frozen=True)
class ModelSpec:
    family: str
    image: ImageTowerSpec | None = None
    text: TextTowerSpec | None = None
    preprocessing: Preprocessing | None = None  # the default, before the checkpoint's own settings
    projector: ProjectorSpec | None = None
    placeholders: PlaceholderSpec = PlaceholderSpec()
    video: VideoSpec | None = None  # the default, like `preprocessing`
    is_joint: bool = False  # the projector's rows join the tokens in the text tower
    shorter_dimensions: Sequence[int] = ()  # the lengths to which its vectors may be cut
    scoring: Literal["sigmoid", "softmax", "cosine"] | None = None
    classifier: ClassifierSpec | None = None
    # Set if the text tower scores a query with a document: PyTorch's class for the last step.
    rerank_activation: str | None = None
    fits_float16: bool = True
    # For other VLMs, vLLM takes no features in a request, or gives a batch's images one length.
    vllm_takes_features: bool = False
