"""The request and response bodies of the protocols that the server speaks."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from vitpack.errors import InputError
from vitpack.spec import Selection

UNNAMED = (None, "", "default", "default/not-specified")  # the last two: SGLang's and Infinity's
LONGEST_TEXT = 100_000  # characters; the model sees far fewer


@dataclass(frozen=True)
class ImageReference:
    """A data URI, bare base64 or a web address. Never a file's name."""

    text: str


Input = str | list[int] | ImageReference


class Body(BaseModel):
    model_config = ConfigDict(strict=True)


class ImageUrl(Body):
    url: str


class Part(Body):
    type: Literal["text", "image_url"] | None = None
    text: str | None = None
    image_url: ImageUrl | str | None = None


class Message(Body):
    role: str = "user"
    content: str | list[Part]


class MixedItem(Body):
    text: str | None = None
    image: str | None = None
    video: None = None


class EmbeddingRequest(Body):
    model: str | None = None
    input: str | MixedItem | list[int] | list[str | MixedItem | list[int]] | None = None
    messages: list[Message] | list[list[Message]] | None = None
    modality: Literal["text", "image"] = "text"
    encoding_format: Literal["float", "base64"] | None = Field(
        None, validation_alias=AliasChoices("encoding_format", "embedding_type")
    )
    dimensions: int | None = None
    normalize: bool | None = Field(
        None, validation_alias=AliasChoices("normalize", "normalized", "use_activation")
    )
    # vLLM's. Other values would change how a client decodes the answer, so they are refused.
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"

    def inputs(self) -> list[Input]:
        if (self.input is None) == (self.messages is None):
            raise InputError("give either input or messages")
        if self.messages is not None:
            single = [message for message in self.messages if isinstance(message, Message)]
            talks = [talk for talk in self.messages if isinstance(talk, list)] or [single]
            return [_from_messages(talk, index) for index, talk in enumerate(talks)]
        if not isinstance(self.input, list):
            return [self._item(self.input, 0)]
        if ids := [value for value in self.input if isinstance(value, int)]:
            return [self._item(ids, 0)]
        return [self._item(value, index) for index, value in enumerate(self.input)]

    def _item(self, value: object, index: int) -> Input:
        if isinstance(value, MixedItem):
            return _one_of([value.text], [value.image], index)
        if not isinstance(value, str) and self.modality == "image":
            raise InputError("with modality 'image', an input is a data URI or a URL", index)
        assert isinstance(value, str | list)
        if isinstance(value, str) and self.modality == "text" and value.startswith("data:image/"):
            raise InputError(
                'this is an image; set "modality": "image", or send {"image": ...}', index
            )
        return (
            ImageReference(value) if isinstance(value, str) and self.modality == "image" else value
        )


def _from_messages(messages: list[Message], index: int) -> Input:
    contents = [message.content for message in messages]
    parts = [
        part
        for content in contents
        for part in ([Part(text=content)] if isinstance(content, str) else content)
    ]
    urls = [p.image_url.url if isinstance(p.image_url, ImageUrl) else p.image_url for p in parts]
    return _one_of([part.text for part in parts], urls, index)


def _one_of(texts: list[str | None], images: list[str | None], index: int) -> Input:
    given, pictures = [text for text in texts if text is not None], [url for url in images if url]
    text = "\n".join(filter(None, given))
    if len(pictures) > 1 or (pictures and text.strip()):
        raise InputError(
            "one vector stands for one image or one text, as this model does not combine them; "
            "send each as an item of its own",
            index,
        )
    if not pictures and not given:
        raise InputError("the item holds neither a text nor an image", index)
    return ImageReference(pictures[0]) if pictures else text


class ImagesRequest(Body):
    model_config = ConfigDict(strict=True, extra="forbid")
    model: str | None = None
    images: str | list[str]

    def inputs(self) -> list[Input]:
        return list(
            map(ImageReference, [self.images] if isinstance(self.images, str) else self.images)
        )


class ClassifyRequest(ImagesRequest):
    labels: list[Annotated[str, Field(max_length=LONGEST_TEXT)]]  # they come back uncut
    template: str | None = None


class FeaturesRequest(ImagesRequest):
    layers: Annotated[list[int], Field(max_length=128)] | int | Literal["all"] | None = None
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
    scores: list[float] = Field(description="In the order of the request's labels.")


class Features(BaseModel):
    object: Literal["features"] = "features"
    index: int
    shape: list[int]
    dtype: str
    image_embeds: str = Field(description="Base64 of torch.save, as vLLM takes it.")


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


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]
