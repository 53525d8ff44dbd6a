"""Arrays and tensors as images."""

from PIL import Image

from vitpack.arrays.interop import Array, is_tensor, to_numpy
from vitpack.errors import InputError

_CHANNELS = (1, 3, 4)


def from_array(array: Array) -> Image.Image:
    if is_tensor(array):
        array = _channels_last(array)
    channels = array.shape[2] if array.ndim == 3 else 1
    if array.dtype != "uint8" or array.ndim not in (2, 3) or channels not in _CHANNELS:
        raise InputError(
            f"an array must be uint8 [height, width, 3], not {array.dtype} {list(array.shape)}; "
            "normalised tensors go in pixel_values="
        )
    return Image.fromarray(array.reshape(array.shape[:2]) if channels == 1 else array)


def _channels_last(tensor: Array) -> Array:
    """PyTorch's libraries give channels first, and `from_numpy` gives them last."""
    shape, dtype = list(tensor.shape), str(tensor.dtype).removeprefix("torch.")
    first, last = (len(shape) == 3 and shape[end] in _CHANNELS for end in (0, -1))
    if dtype != "uint8" or not (first or last or len(shape) == 2):
        raise InputError(
            f"a tensor must be uint8 [3, height, width] or [height, width, 3], not {dtype} "
            f"{shape}; give a batch as list(batch); normalised tensors go in pixel_values="
        )
    if first and last:
        raise InputError(
            f"the channels of a tensor of shape {shape} could be first or last; "
            "pass a NumPy array of [height, width, channels]"
        )
    return to_numpy(tensor).transpose(1, 2, 0) if first else to_numpy(tensor)
