"""`vitpack info`."""

from typing import TYPE_CHECKING, Annotated

import typer

from vitpack.cli import options
from vitpack.spec import TransformerSpec

if TYPE_CHECKING:
    from vitpack.model.model import Model


def info(
    model: Annotated[str | None, typer.Argument(help="Also describe this model.")] = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    precision: options.PrecisionName = "auto",
    device: options.Device = "auto",
) -> None:
    """Show the hardware, the back end that runs and why, and a model's towers and sizes."""
    from importlib import metadata

    from vitpack.backends import choose_backend, hardware
    from vitpack.interop import has_torch

    backend, reason = choose_backend(device, precision)
    lines = {
        "PyTorch": metadata.version("torch") if has_torch() else "not installed",
        "processor": f"{hardware.processor_name()}, {hardware.compute_threads()} threads",
        "device": backend.describe_device(),
        "precision": backend.precision,
        "back end": backend.name,
        "because": reason,
    }
    if model is not None:
        place = {"revision": revision, "subfolder": subfolder}
        lines |= _describe(options.load_model(model, precision=precision, device=device, **place))
    for name, value in lines.items():
        print(f"{name:<14}{value}")


def _shape(spec: TransformerSpec) -> str:
    return f"{spec.depth} blocks, width {spec.width}, {spec.heads} heads, MLP {spec.mlp_width}"


def _describe(model: "Model") -> dict[str, str]:
    from vitpack.model.model import engine_of

    spec = engine_of(model).info.spec
    lines = {"model": spec.family}
    if spec.image:
        lines["image tower"] = _shape(spec.image.transformer)
        lines["images"] = f"{model.image_size or 'any size'}, in patches of {model.patch_size}"
        lines["features"] = f"up to {model.max_image_tokens} rows of {model.feature_width}"
    if spec.text:
        lines["text tower"] = f"{_shape(spec.text.transformer)}, {spec.text.positions} positions"
    lines["embedding"] = str(model.dim or "none: no pooled output")
    return lines
