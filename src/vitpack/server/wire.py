"""The request and response bodies of the protocols that the server speaks."""

import base64
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import PydanticCustomError

from vitpack.engine import Input, TokenIds, label_texts, looks_like_image
from vitpack.errors import InputError
from vitpack.spec import Selection

UNNAMED = (None, "", "default", "default/not-specified")  # the last two: SGLang's and Infinity's
LONGEST_TEXT = 100_000  # characters; the model sees far fewer
_OTHER_MEDIA = "audio and video are not supported; send texts or images"
_DATA_URI = re.compile(r"data:(?P<medium>\w*)[^,\s]*,", re.IGNORECASE)
_BASE64 = re.compile(r"((?:[\w+/-]{4}){8,11})[\w+/\r\n-]*=*", re.ASCII)  # [1]: the file's header


@dataclass(frozen=True)
class ImageReference:
    """A data URI, bare base64 or a web address. Never a file's name."""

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


class WithoutMedia(Body):
    """Unknown fields are ignored, but a vector that left these out would be a wrong one."""

    audio: Refused = Field(None, validation_alias=AliasChoices("audio", "audio_url", "input_audio"))
    video: Refused = Field(None, validation_alias=AliasChoices("video", "video_url"))


class ImageUrl(Body):
    url: str


class Part(WithoutMedia):
    type: Literal["text", "image_url"] | None = None
    text: str | None = None
    image_url: ImageUrl | str | None = None


class Message(WithoutMedia):
    role: str = "user"
    content: str | Entries[Part]


class MixedItem(WithoutMedia):
    text: str | None = None
    image: str | None = None
    bytes: str | None = None  # Jina's names for an image
    url: str | None = None
    content: str | Entries[Part] | None = None  # with this, it is one of vLLM's messages

    @property
    def images(self) -> list[str | None]:
        return [self.image, self.bytes, self.url]

    @property
    def is_message(self) -> bool:
        return self.content is not None and self.text is None and not any(self.images)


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
    normalize: bool | None = Field(
        None, validation_alias=AliasChoices("normalize", "normalized", "use_activation")
    )
    # vLLM's. Other values would change how a client decodes the answer, so they are refused.
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"
    truncate_prompt_tokens: int | None = Field(None, ge=-1)

    def inputs(self) -> list[Input]:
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
            return item_of([value.text], value.images, index)
        if isinstance(value, list) and value and isinstance(value[0], Message):
            return _from_messages(value, index)
        if isinstance(value, str) and _medium_of(value) in ("audio", "video"):
            raise InputError(_OTHER_MEDIA, index)
        if self.modality == "image":
            if not isinstance(value, str):
                raise InputError("with modality 'image', an input is a data URI or a URL", index)
            return Input.image(ImageReference(value))
        if isinstance(value, str):
            _require_words(value, index)
        return Input.text(value if isinstance(value, str) else TokenIds(value))


class ImageEmbeddingRequest(EmbeddingRequest):
    modality: Literal["image"] = "image"


def _from_messages(messages: list[Message], index: int) -> Input:
    texts: list[str | None] = []
    urls = []
    for message in messages:
        if isinstance(message.content, str):
            texts.append(message.content)
        else:
            texts += [part.text for part in message.content]
            urls += [part.image_url for part in message.content]
    return item_of(texts, [url.url if isinstance(url, ImageUrl) else url for url in urls], index)


def item_of(texts: list[str | None], images: list[str | None], index: int) -> Input:
    given, pictures = [text for text in texts if text is not None], [url for url in images if url]
    for text in given:
        _require_words(text, index)
    text = "\n".join(text[:LONGEST_TEXT] for text in given if text)
    if not pictures and not given:
        raise InputError("the item holds neither a text nor an image", index)
    inputs = [Input.image(ImageReference(url)) for url in pictures]
    inputs += [Input.text(text)] if text.strip() or not pictures else []
    return Input(tuple(part for each in inputs for part in each.parts))


def _require_words(text: str, index: int) -> None:
    medium = _medium_of(text)
    if medium == "image":
        raise InputError('this is an image; set "modality": "image", or send {"image": ...}', index)
    if medium in ("audio", "video"):
        raise InputError(_OTHER_MEDIA, index)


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
        return [Input.image(ImageReference(image)) for image in images]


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


class Listing(BaseModel):
    id: str
    object: Literal["list"] = "list"
    created: int
    model: str
    data: list[Embedding] | list[Classification] | list[Features]
    usage: Usage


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
