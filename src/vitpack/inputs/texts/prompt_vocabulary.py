"""The tokens of a VLM's language model, for what a prompt has around its images."""

from vitpack.checkpoint import Checkpoint
from vitpack.errors import CheckpointError

# The ids in the published tokenizers, for a checkpoint that comes without one.
_USUAL_IDS = {"[IMG_BREAK]": 12, "[IMG_END]": 13, **{"\n" * n: 106 + n for n in range(1, 32)}}


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = None
        files = checkpoint.files
        if found := files and files.first([f"{checkpoint.folder}tokenizer.json"]):
            import tokenizers

            try:
                self._tokenizer = tokenizers.Tokenizer.from_file(str(found[1]))
            except Exception as error:  # that library raises no narrower kind
                raise CheckpointError(
                    f"{found[1]} does not load ({error}); fetch it again"
                ) from error
            self._tokenizer.no_padding()
            self._tokenizer.no_truncation()

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token) if self._tokenizer else _USUAL_IDS.get(token)

    def encode(self, text: str) -> list[int]:
        assert self._tokenizer is not None
        return self._tokenizer.encode(text, add_special_tokens=False).ids
