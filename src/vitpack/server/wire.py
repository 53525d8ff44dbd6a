"""The request and response bodies of the protocols that the server speaks."""

import base64
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import PydanticCustomError

from vitpack.engine import ClipLayout, Input, Modality, TokenIds, label_texts, looks_like_image
from vitpack.engine import Part as InputPart
from vitpack.errors import InputError
from vitpack.spec import Selection

UNNAMED = (None, "", "default", "default/not-specified")  # the last two: SGLang's and Infinity's
LONGEST_TEXT = 100_000  # characters; the model sees far fewer
_OTHER_MEDIA = "audio is not supported; send texts, images or videos"
_VIDEO_AS_TEXT = 'this is a video; send it as {"video": ...}'
_DATA_URI = re.compile(r"data:(?P<medium>\w*)[^,\s]*,", re.IGNORECASE)
_BASE64 = re.compile(r"((?:[\w+/-]{4}){8,11})[\w+/\r\n-]*=*", re.ASCII)  # [1]: the file's header


@dataclass(frozen=True)
class Reference:
    """An image or a video, as a data URI, bare base64 or a web address. Never a file's name."""

    text: str


@dataclass(frozen=True)
class Prompt:
    """A label in its template. It is written out late, and only as far as a text is read."""

    label: str
    template: str

    def text(self) -> str:
        return self.template.replace("{}", self.label, LONGEST_TEXT // (len(self.label) or 1) + 1)


def _refuse_media(value: object) -> None:
    if value is not None:
        raise PydanticCustomError("unsupported", _OTHER_MEDIA)


_Entry = TypeVar("_Entry")
# Else each wrong entry gets a complaint from each member of a union.
Entries = Annotated[list[_Entry], Field(fail_fast=True)]
Refused = Annotated[None, BeforeValidator(_refuse_media)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True)


class WithoutAudio(Body):
    """Unknown fields are ignored, but a vector that left it out would be a wrong one."""

    audio: Refused = Field(None, validation_alias=AliasChoices("audio", "audio_url", "input_audio"))


class Url(Body):
    url: str


Piece = tuple[Modality, str | None]  # of an item; a medium's is its reference


def _reference(given: Url | str | None) -> str | None:
    return given.url if isinstance(given, Url) else given


class Part(WithoutAudio):
    type: Literal["text", "image_url", "video_url"] | None = None
    text: str | None = None
    image_url: Url | str | None = None
    video_url: Url | str | None = Field(None, validation_alias=AliasChoices("video_url", "video"))

    def pieces(self) -> list[Piece]:
        image, video = _reference(self.image_url), _reference(self.video_url)
        return [("image", image), ("video", video), ("text", self.text)]


class Message(WithoutAudio):
    role: str = "user"
    content: str | Entries[Part]
    video: None = Field(None, validation_alias=AliasChoices("video", "video_url"))  # it is a part


class MixedItem(WithoutAudio):
    text: str | None = None
    image: str | Entries[str] | None = None
    bytes: str | None = None  # Jina's names for an image
    url: str | None = None
    video: Url | str | None = Field(None, validation_alias=AliasChoices("video", "video_url"))
    content: str | Entries[Part] | None = None  # with this, it is one of vLLM's messages
    order: SkipJsonSchema[list[str]] = []  # of the keys as they were sent

    @model_validator(mode="before")
    @classmethod
    def _note_order(cls, given: Any) -> Any:
        return {**given, "order": list(given)} if isinstance(given, dict) else given

    def pieces(self) -> list[Piece]:
        images = self.image if isinstance(self.image, list) else [self.image]
        by_key: dict[str, list[Piece]] = {
            "text": [("text", self.text)],
            "image": [("image", image) for image in images],
            "bytes": [("image", self.bytes)],
            "url": [("image", self.url)],
            "video": [("video", _reference(self.video))],
        }
        keys = dict.fromkeys("video" if key == "video_url" else key for key in self.order)
        return [piece for key in keys for piece in by_key.get(key, ()) if piece[1] is not None]

    @property
    def is_message(self) -> bool:
        return self.content is not None and not self.pieces()


class EmbeddingRequest(Body):
    model: str | None = None
    input: (
        str
        | MixedItem
        | Entries[int]
        | Entries[str | MixedItem | Entries[int] | Entries[Message]]
        | None
    ) = None
    messages: Entries[Message] | Entries[Entries[Message]] | None = None
    modality: Literal["text", "image"] = "text"
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] | None = Field(
        None, validation_alias=AliasChoices("encoding_format", "embedding_type")
    )
    dimensions: int | None = None
    prompt_name: str | None = None
    normalize: bool | None = Field(
        None, validation_alias=AliasChoices("normalize", "normalized", "use_activation")
    )
    # vLLM's. Other values would change how a client decodes the answer, so they are refused.
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"
    truncate_prompt_tokens: int | None = Field(None, ge=-1)

    def inputs(self, is_joint: bool) -> list[Input]:
        """With `is_joint`, an item's parts stay as they are. Otherwise its texts become lines."""
        return [given if is_joint else _with_one_text(given) for given in self._inputs()]

    def _inputs(self) -> list[Input]:
        if (self.input is None) == (self.messages is None):
            raise InputError("give either input or messages")
        if self.messages is not None:
            single = [message for message in self.messages if isinstance(message, Message)]
            talks = [talk for talk in self.messages if isinstance(talk, list)] or [single]
            return [_from_messages(talk, index) for index, talk in enumerate(talks)]
        values: list[Any] = self.input if isinstance(self.input, list) else [self.input]
        if values and isinstance(values[0], int):
            return [self._item(values, 0)]
        if values and all(isinstance(value, MixedItem) and value.is_message for value in values):
            return [_from_messages(values, 0)]  # one conversation, as in `messages`
        return [self._item(value, index) for index, value in enumerate(values)]

    def _item(self, value: str | MixedItem | list[Any], index: int) -> Input:
        if isinstance(value, MixedItem):
            return item_of(value.pieces(), index)
        if isinstance(value, list) and value and isinstance(value[0], Message):
            return _from_messages(value, index)
        if isinstance(value, str) and _medium_of(value) in ("audio", "video"):
            _require_words(value, index)
        if self.modality == "image":
            if not isinstance(value, str):
                raise InputError("with modality 'image', an input is a data URI or a URL", index)
            return Input.image(Reference(value))
        if isinstance(value, str):
            _require_words(value, index)
        return Input.text(value if isinstance(value, str) else TokenIds(value))


class ImageEmbeddingRequest(EmbeddingRequest):
    modality: Literal["image"] = "image"


def _from_messages(messages: list[Message], index: int) -> Input:
    pieces: list[Piece] = []
    # As in the chat template, a system's message comes first.
    for message in sorted(messages, key=lambda each: getattr(each, "role", "") != "system"):
        if isinstance(message.content, str):
            pieces.append(("text", message.content))
        else:
            pieces += [piece for part in message.content for piece in part.pieces()]
    return item_of(pieces, index)


def item_of(pieces: list[Piece], index: int) -> Input:
    parts = []
    for modality, value in pieces:
        if modality == "text" and value is not None:
            _require_words(value, index)
            parts.append(InputPart("text", value[:LONGEST_TEXT]))
        elif value:
            parts.append(InputPart(modality, Reference(value)))
    if not parts:
        raise InputError("the item holds neither a text nor an image", index)
    return Input(tuple(parts))


def _with_one_text(given: Input) -> Input:
    if len(given.parts) == 1:
        return given
    text = "\n".join(source for modality, source in given.parts if modality == "text" and source)
    media = [part for part in given.parts if part.modality != "text"]
    return Input((*media, *[InputPart("text", text)] * bool(text.strip() or not media)))


def _require_words(text: str, index: int) -> None:
    medium = _medium_of(text)
    if medium == "image":
        raise InputError('this is an image; set "modality": "image", or send {"image": ...}', index)
    if medium in ("audio", "video"):
        raise InputError(_OTHER_MEDIA if medium == "audio" else _VIDEO_AS_TEXT, index)


def _medium_of(text: str) -> str | None:
    """What a data URI or bare base64 holds, judged by its beginning. None for words."""
    start, medium = text[:512].strip(), None
    if uri := _DATA_URI.match(start):
        start, medium = start[uri.end() :], uri["medium"].lower()
    # Some signatures are short: JPEG XL's reads "/wo". Paths and words have fewer capitals.
    if not (encoded := _BASE64.fullmatch(start)) or sum(map(str.isupper, encoded[1])) < 8:
        return medium
    return "image" if looks_like_image(base64.urlsafe_b64decode(encoded[1])) else medium


class ImagesRequest(Body):
    model_config = ConfigDict(strict=True, extra="forbid")
    model: str | None = None
    images: str | Entries[str]

    def inputs(self) -> list[Input]:
        images = [self.images] if isinstance(self.images, str) else self.images
        return [Input.image(Reference(image)) for image in images]


class ClassifyRequest(ImagesRequest):
    # They come back uncut. Without them, the model's own head gives the scores.
    labels: Entries[Annotated[str, Field(max_length=LONGEST_TEXT)]] | None = None
    template: str | None = None

    def prompts(self) -> list[Input]:
        template = "{}" if self.template is None else self.template[: 2 * LONGEST_TEXT + 2]
        label_texts([""] if self.labels else [], template)  # for its checks
        return [Input.text(Prompt(label, template)) for label in self.labels or ()]


class FeaturesRequest(ImagesRequest):
    layers: Annotated[Entries[int], Field(max_length=128)] | int | Literal["all"] | None = None
    select: Selection = "all"
    final_norm: bool | None = None
    encoding_format: Literal["base64", "safetensors"] = "base64"
    images: str | Entries[str] = []
    videos: str | Entries[str] = []
    fps: float | None = Field(None, gt=0, le=1000, description="At which videos are sampled.")
    tiling: bool = Field(True, description="False gives each image one tile.")
    max_pixels: int | None = Field(None, ge=1, description="For Qwen; at most the server's.")
    prompt_token_ids: Entries[Annotated[int, Field(ge=0)]] | None = Field(
        None, description="With one marker for each image. The answer has them expanded."
    )

    def inputs(self) -> list[Input]:
        if self.images and self.videos:
            raise InputError("give either images or videos")
        if self.prompt_token_ids is not None:
            if self.videos:
                raise InputError("prompt_token_ids is for images; a video's placeholder is a text")
            if self.layers is not None or self.select != "all":
                raise InputError("prompt_token_ids needs the default layers and select")
        videos = [self.videos] if isinstance(self.videos, str) else self.videos
        return super().inputs() + [Input((InputPart("video", Reference(v)),)) for v in videos]


class Usage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class Embedding(BaseModel):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str


class Classification(BaseModel):
    object: Literal["classification"] = "classification"
    index: int
    label: str = Field(description="The label with the highest score.")
    scores: list[float] = Field(description="In the order of the request's labels, or the model's.")


class Features(BaseModel):
    object: Literal["features"] = "features"
    index: int
    shape: list[int]
    dtype: str
    image_embeds: str = Field(description="Base64 of torch.save.")
    image_grid_thw: tuple[int, int, int] | None = Field(
        None, description="Tiles, and rows and columns of patches, if the model's images vary."
    )
    positions: list[int] | None = Field(None, description="Of its rows, in prompt_token_ids.")
    video: ClipLayout | None = None


class Listing(BaseModel):
    id: str
    object: Literal["list"] = "list"
    created: int
    model: str
    data: list[Embedding] | list[Classification] | list[Features]
    usage: Usage
    prompt_token_ids: list[int] | None = None


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "vitpack"
    stats: dict[str, float] = Field(description="The queue, by Infinity's names.")
    capabilities: list[str]
    backend: str = "vitpack"
    labels: list[str] | None = Field(description="Those of the model's own head.")


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]
