"""What stands for a clip in a VLM's prompt, as text: its times can merge with the words around."""

from datetime import timedelta

from vitpack.inputs.videos.clips import Sampling
from vitpack.spec import Extent

_PAD, _START, _END = "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"
_AROUND = "<fake_token_around_image>"
_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
MARKERS = {"qwen2": _PAD, "qwen3": _START + _PAD + _END, "smolvlm": "<video>", "gemma": "<|video|>"}


def placeholder(style: str, sampling: Sampling, rows: Extent, frames_per_patch: int) -> str:
    """`rows` are the clip's features, with a tile for each moment."""
    seconds, slots = sampling.seconds, rows.grid.area
    if style == "qwen2":
        return _PAD * rows.area
    if style == "gemma":
        return f"<|image>{MARKERS[style] * slots}<image|>" * len(seconds)
    if style == "qwen3":
        patches = (
            seconds[at : at + frames_per_patch] for at in range(0, len(seconds), frames_per_patch)
        )
        times = ((own[0] + own[-1]) / 2 for own in patches)
        return "".join(f"<{time:.1f} seconds>{_START}{_PAD * slots}{_END}" for time in times)
    # These are the words that SmolVLM2 was trained with.
    duration = timedelta(seconds=int(sampling.total / sampling.rate))
    text = f"You are provided the following series of {in_words(len(seconds))} frames from a "
    text += f"{duration} [H:MM:SS] video.\n"
    for time in map(int, seconds):
        text += f"\nFrame from {time // 60:02d}:{time % 60:02d}:"
        text += f"{_AROUND}<global-img>{'<image>' * slots}{_AROUND}"
    return text + "\n\n"


def in_words(number: int) -> str:
    """Below a thousand."""
    if number < 20:
        return _UNITS.split()[number]
    if number < 100:
        head, joint, rest = _TENS.split()[number // 10 - 2], "-", number % 10
    else:
        head, joint, rest = f"{in_words(number // 100)} hundred", " and ", number % 100
    return head + joint + in_words(rest) if rest else head
