"""Expands the image markers of a VLM's prompt into placeholder tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vitpack.checkpoint import Checkpoint
from vitpack.errors import CheckpointError, InputError
from vitpack.spec import Extent, PlaceholderSpec

_AROUND_TILE = "<fake_token_around_image>"
# The ids in the published tokenizers, for a checkpoint that comes without one.
_USUAL_IDS = {"[IMG_BREAK]": 12, "[IMG_END]": 13, **{"\n" * n: 106 + n for n in range(1, 32)}}


class Vocabulary:
    """The tokens of a VLM's language model, for what a prompt has around its images."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = None
        places = (files.first([f"{folder}tokenizer.json"]) for files, folder in checkpoint.places)
        if found := next(filter(None, places), None):
            import tokenizers

            try:
                self._tokenizer = tokenizers.Tokenizer.from_file(str(found[1]))
            except Exception as error:  # that library raises no narrower kind
                raise CheckpointError(f"{found[1]} does not load ({error}); restore it") from error
            self._tokenizer.no_padding()
            self._tokenizer.no_truncation()

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token) if self._tokenizer else _USUAL_IDS.get(token)

    def encode(self, text: str) -> list[int]:
        assert self._tokenizer is not None
        return self._tokenizer.encode(text, add_special_tokens=False).ids


@dataclass(frozen=True)
class ExpandedPrompt:
    token_ids: list[int]
    image_positions: list[list[int]]  # for each image, the indices that take its feature rows


@dataclass(frozen=True)
class PromptExpander:
    spec: PlaceholderSpec
    image_token: int
    vocabulary: Callable[[], Vocabulary]

    def __call__(self, ids: list[int], images: Sequence[Extent]) -> ExpandedPrompt:
        """`images` gives the rows and columns of each image's placeholders."""
        if self.spec.tiled_only_alone and len(images) > 1:
            raise InputError(
                "this model was trained without tiling where a prompt has several images; "
                "load it with tiling=False for such prompts"
            )
        layouts = list(map(self._layout, images))
        if (done := self._locate(ids, layouts)) is not None:
            return done
        markers = {self.image_token, *(self.spec.frame or ())[:1]}
        found = sum(token in markers for token in ids)
        if found != len(images):
            raise InputError(
                f"the prompt has {found} image markers (token {' or '.join(map(str, markers))}) "
                f"for {len(images)} images; give one marker for each image"
            )
        pieces: list[list[int]] = [[]]
        remaining = iter(layouts)
        for token in ids:
            if token in markers:
                pieces += [next(remaining), []]
            else:
                pieces[-1].append(token)
        joined = [token for piece in pieces for token in piece]
        expanded = self._set_apart(pieces) if self.spec.blank_lines else joined
        done = self._locate(expanded, layouts)
        assert done is not None
        return done

    def _layout(self, image: Extent) -> list[int]:
        grid = image.grid
        if self.spec.tile_tags:
            return self._tagged_tiles(image)
        if self.spec.row_breaks:
            rows = ([self.image_token] * grid.columns + [self._id("[IMG_BREAK]")]) * grid.rows
            return [*rows[:-1], self._id("[IMG_END]")]
        slots = [self.image_token] * image.area
        frame = list(map(self._id, self.spec.tags)) if self.spec.tags else self.spec.frame
        return [frame[0], *slots, frame[1]] if frame else slots

    def _tagged_tiles(self, image: Extent) -> list[int]:
        """The tags are special tokens in some vocabularies, and plain text in others."""
        around, encode, tiles = self._id(_AROUND_TILE), self.vocabulary().encode, image.tiles
        slots, ids = [self.image_token] * image.grid.area, []
        for row in range(1, tiles.grid.rows + 1) if tiles.overview else ():
            for column in range(1, tiles.grid.columns + 1):
                ids += [around, *encode(f"<row_{row}_col_{column}>"), *slots]
            ids += encode("\n\n" if row == tiles.grid.rows else "\n")
        return [*ids, around, *encode("<global-img>"), *slots, around]

    def _locate(self, ids: list[int], layouts: list[list[int]]) -> ExpandedPrompt | None:
        """The prompt's placeholders, if it holds exactly these layouts."""
        slots = [index for index, token in enumerate(ids) if token == self.image_token]
        positions = []
        for layout in layouts:
            count = layout.count(self.image_token)
            own, slots = slots[:count], slots[count:]
            start = own[0] - layout.index(self.image_token) if own else -1
            if start < 0 or ids[start : start + len(layout)] != layout:
                return None
            positions.append(own)
        unexpanded = self.spec.frame and ids.count(self.spec.frame[0]) != len(layouts)
        return None if slots or unexpanded else ExpandedPrompt(ids, positions)

    def _set_apart(self, pieces: list[list[int]]) -> list[int]:
        """Gemma 3 has two newlines on each side of an image, and one token for a run of them."""
        lookup = self.vocabulary().id_of
        tokens = {n: token for n in range(1, 32) if (token := lookup("\n" * n)) is not None}
        lengths = {token: n for n, token in tokens.items()}
        blank_line = self._id("\n\n")

        def join(left: list[int], right: list[int]) -> list[int]:
            if left and right and left[-1] in lengths and right[0] in lengths:
                merged = tokens.get(lengths[left[-1]] + lengths[right[0]])
                if merged is not None:
                    return [*left[:-1], merged, *right[1:]]
            return left + right

        result: list[int] = []
        for index, piece in enumerate(pieces):
            result = join(result, [blank_line, *piece, blank_line] if index % 2 else piece)
        return result

    def _id(self, token: str) -> int:
        if (found := self.vocabulary().id_of(token)) is None:
            raise InputError(f"the checkpoint's tokenizer has no {token!r}, which images need")
        return found
