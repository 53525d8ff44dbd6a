"""timm's SigLIP and PE-Core trunks, as open_clip holds them. A config gives only their name."""

from dataclasses import dataclass, replace

from vitpack.arrays.dtypes import HostArray
from vitpack.errors import CheckpointError
from vitpack.families import configs, layouts
from vitpack.families import open_clip_keys as keys
from vitpack.families.base import Config, Spelling, Stored, Table
from vitpack.spec import AttentionPooling, ImageTowerSpec, LearnedPositions, Projection


@dataclass(frozen=True)
class Trunk:
    """Under the names by which `timm_model_kwargs` changes them."""

    embed_dim: int
    depth: int
    num_heads: int
    mlp_ratio: float = 4


_BASE, _LARGE = Trunk(768, 12, 12), Trunk(1024, 24, 16)
_SO400M, _GIANT = Trunk(1152, 27, 16, 3.7362), Trunk(1536, 40, 16)
_ERF, _TANH = "gelu", "gelu_pytorch_tanh"
# The activation goes with the name, even where the weights were trained with the other one.
SIGLIP = {
    f"vit_{name}_patch{patch}_siglip_{side}": (shape, patch, activation)
    for name, shape, patch, sides, activation in [
        ("base", _BASE, 16, (224, 256, 384, 512), _ERF),
        ("base", _BASE, 32, (256,), _TANH),
        ("large", _LARGE, 16, (256, 384), _ERF),
        ("large", _LARGE, 16, (512,), _TANH),
        ("so400m", _SO400M, 14, (224, 378, 384), _ERF),
        ("so400m", _SO400M, 16, (256, 384, 512), _TANH),
        ("giantopt", _GIANT, 16, (256, 384), _TANH),
    ]
    for side in sides
}
_PE_CORE = {  # with the patch size, and the side of the grid that rotary positions span
    "vit_pe_core_tiny_patch16_384": (Trunk(192, 12, 3), 16, 24),
    "vit_pe_core_small_patch16_384": (Trunk(384, 12, 6), 16, 24),
    "vit_pe_core_base_patch16_224": (_BASE, 16, 14),
    "vit_pe_core_large_patch14_336": (_LARGE, 14, 24),
    "vit_pe_core_gigantic_patch14_448": (Trunk(1536, 50, 16, 8960 / 1536), 14, 32),
}
_PE_POOLING_HEADS = 8
_NOT_IMPLEMENTED = {"convnext": "ConvNeXt", "resnet": "ResNet", "eva": "EVA", "naflex": "NaFlex"}


def names_under(trunk: str) -> dict[str, Spelling | tuple[Spelling, ...]]:
    block, head = f"{trunk}blocks.{{}}", f"{trunk}attn_pool"
    return {
        "patch.weight": Stored(f"{trunk}patch_embed.proj.weight", layouts.flatten_kernel),
        "patch.bias": f"{trunk}patch_embed.proj.bias",
        "class_token": f"{trunk}cls_token",
        "registers": f"{trunk}reg_token",
        "positions": f"{trunk}pos_embed",
        "first_norm": f"{trunk}norm_pre",
        **layouts.fused_qkv("blocks.{}", f"{block}.attn.qkv.weight", f"{block}.attn.qkv.bias"),
        **layouts.blocks(
            f"{trunk}blocks",
            attention_norm="norm1",
            output="attn.proj",
            attention_scale="ls1.gamma",
            mlp_norm="norm2",
            up="mlp.fc1",
            down="mlp.fc2",
            mlp_scale="ls2.gamma",
        ),
        "final_norm": f"{trunk}norm",
        "head.probe": f"{head}.latent",
        "head.q": f"{head}.q",
        **layouts.fused(["head.k", "head.v"], f"{head}.kv.weight", f"{head}.kv.bias"),
        "head.output": f"{head}.proj",
        "head.mlp_norm": f"{head}.norm",
        "head.up": f"{head}.mlp.fc1",
        "head.down": f"{head}.mlp.fc2",
    }


_NAMES: Table = {**names_under("trunk."), "projection": ("trunk.head", "head.proj")}


def trunk(config: Config) -> tuple[ImageTowerSpec, Table]:
    name = config["timm_model_name"].partition(".")[0]  # a tag may follow
    if name in SIGLIP:
        return _tower(config, *SIGLIP[name], 1e-6), _NAMES
    if name in _PE_CORE:
        return _pe_core(config, name)
    kind = next((f" ({kind})" for word, kind in _NOT_IMPLEMENTED.items() if word in name), "")
    raise CheckpointError(
        f"timm's tower {name}{kind} is not implemented; in open_clip's layout vitpack runs "
        "open_clip's own ViT, fixed-size SigLIP and SigLIP 2, and PE-Core"
    )


def _tower(
    config: Config, trunk: Trunk, patch: int, activation: str, epsilon: float
) -> ImageTowerSpec:
    changes = keys.read(config["timm_model_kwargs"] or {}, "timm_model_kwargs")
    sizes = {**vars(trunk), "patch_size": patch, **changes}
    width, depth, heads = (configs.count(sizes, key) for key in ("embed_dim", "depth", "num_heads"))
    mlp_width, patch = int(width * float(sizes["mlp_ratio"])), configs.side(sizes, "patch_size")
    shape = configs.shape_defaults(width, depth, heads, mlp_width, activation, epsilon)
    keys.choice(config, "timm_pool", ["map"])
    # Where open_clip is told of no projection, the trunk's classifier is one.
    kind = keys.choice(config, "timm_proj", ("none", "linear", "", None))
    biased = not kind or bool(config["timm_proj_bias"])
    return ImageTowerSpec(
        configs.read_transformer(shape),
        patch,
        LearnedPositions(configs.side(config, "image_size") // patch, "antialiased bicubic"),
        pooling=AttentionPooling(),
        projection=None if kind == "none" else Projection(biased),
    )


def _pe_core(config: Config, name: str) -> tuple[ImageTowerSpec, Table]:
    trunk, patch, span = _PE_CORE[name]
    plain, class_token = _tower(config, trunk, patch, _ERF, 1e-5), "gigantic" not in name
    shape = plain.transformer
    if shape.width % _PE_POOLING_HEADS:
        raise CheckpointError(f"PE-Core's pooling heads do not divide a width of {shape.width}")
    tower = replace(
        plain,
        rotary=configs.rotary({}, shape, 10_000, origin=int(class_token), span=span),
        patch_bias=False,
        class_token=class_token,
        first_norm=True,
        pooling=AttentionPooling(heads=_PE_POOLING_HEADS, mlp_width=4 * shape.width),
    )
    rotated = {
        ours: _in_rotary_order(stored, shape.heads)
        for ours, stored in _NAMES.items()
        if ours.startswith(("blocks.{}.q.", "blocks.{}.k.")) and isinstance(stored, Stored)
    }
    return tower, {**_NAMES, **rotated}


def _in_rotary_order(stored: Stored, heads: int) -> Stored:
    """PE pairs adjacent channels, columns first; `nn` pairs a head's halves, rows first."""

    def convert(fused: HostArray) -> HostArray:
        own = stored.convert(fused)
        axes = own.reshape(heads, 2, len(own) // (4 * heads), 2, -1)
        return axes[:, ::-1].transpose(0, 3, 1, 2, 4).reshape(own.shape)

    return Stored(stored.name, convert)
