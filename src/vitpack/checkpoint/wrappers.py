"""Takes off the prefixes that training leaves on the names of weights."""

import re
from collections.abc import Collection, Sequence

from vitpack.errors import CheckpointError

# torch.compile, FSDP and activation checkpointing wrap any module; DataParallel, the whole model.
_WRAPPER = re.compile(r"^module\.|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_FOR_TRAINING = re.compile("loss|criterion|metric|optim")


def without_wrappers(name: str) -> str:
    while (plain := _WRAPPER.sub("", name)) != name:
        name = plain
    return name


def unwrapped(stored: Collection[str], landmarks: Sequence[str]) -> dict[str, str]:
    """The stored name for each plain one. `landmarks` spell one weight that the model must have.

    Whatever precedes it is the attribute, or the key, under which the training code kept the model.
    """
    names = {without_wrappers(name): name for name in stored}
    prefixes = sorted(
        min(fitting, key=len)
        for name in names
        if (fitting := [name[: -len(end)] for end in landmarks if f".{name}".endswith(f".{end}")])
    )
    if not prefixes or not prefixes[0]:
        return names
    if len(prefixes) > 1:
        raise CheckpointError(
            f"the checkpoint holds the model twice, under {prefixes[0]!r} and {prefixes[1]!r}; "
            "save the one that you want by itself"
        )
    (prefix,) = prefixes
    outside = (name for name in names if not name.startswith(prefix) and name.endswith(".weight"))
    if extra := [name for name in outside if not _FOR_TRAINING.search(name)]:
        raise CheckpointError(
            f"the checkpoint holds the model under {prefix!r}, and beside it {extra[0]}, for which "
            "the config has no place; to run the model without that, save it by itself"
        )
    return {
        name.removeprefix(prefix): own for name, own in names.items() if name.startswith(prefix)
    }
