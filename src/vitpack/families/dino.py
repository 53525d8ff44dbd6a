"""Plain ViT, DINOv2 and DINOv3. Their vector is the class token after the final norm."""

from contextlib import suppress
from dataclasses import replace

from vitpack.errors import CheckpointError
from vitpack.families import configs, layouts
from vitpack.families.base import (
    Architecture,
    Config,
    Names,
    Stored,
    Table,
    Weights,
    image_encoder,
    with_class_head,
)
from vitpack.families.preprocessing import (
    BICUBIC,
    BILINEAR,
    HALVES,
    IMAGENET_MEAN,
    IMAGENET_STD,
    square,
    stretched,
)
from vitpack.spec import (
    ClassTokenPooling,
    ImageTowerSpec,
    LayerKind,
    LearnedPositions,
    Preprocessing,
    ResizeShortestEdge,
    TokenPooling,
    TransformerSpec,
)

_VIT_DEFAULTS = configs.image_defaults(768, 12, 12, 3072, "gelu", 1e-12, side=224, patch=16)
_V2_DEFAULTS = {**_VIT_DEFAULTS, "layer_norm_eps": 1e-6, "mlp_ratio": 4}
_V3_DEFAULTS = configs.image_defaults(384, 12, 6, 1536, "gelu", 1e-5, side=224, patch=16)
# With these layers in 8 bits, DINO would miss int8's bound.
KEEP_16BIT: tuple[LayerKind, ...] = ("first_block", "output", "last_mlp")
_DINO_BLOCKS = {"layer_scale": True, "keep_16bit": KEEP_16BIT}
_V3_BIASES = {"q": "query", "k": "key", "v": "value", "output": "proj", "mlp": "mlp"}

# The second spellings are those of transformers' modules, which it renames when it saves.
EMBEDDINGS: Table = {
    "patch.weight": Stored("embeddings.patch_embeddings.projection.weight", layouts.flatten_kernel),
    "patch.bias": "embeddings.patch_embeddings.projection.bias",
    "class_token": "embeddings.cls_token",
    "registers": "embeddings.register_tokens",
    "positions": "embeddings.position_embeddings",
    "final_norm": "layernorm",
}
_ATTENTION = {
    "q": ("attention.attention.query", "attention.q_proj"),
    "k": ("attention.attention.key", "attention.k_proj"),
    "v": ("attention.attention.value", "attention.v_proj"),
    "output": ("attention.output.dense", "attention.o_proj"),
}
_SCALED = {
    "attention_norm": "norm1",
    "attention_scale": "layer_scale1.lambda1",
    "mlp_norm": "norm2",
    "mlp_scale": "layer_scale2.lambda1",
}
_VIT_NAMES = {
    **EMBEDDINGS,
    **layouts.blocks(
        "encoder.layer",
        "layers",
        **_ATTENTION,
        attention_norm="layernorm_before",
        mlp_norm="layernorm_after",
        up=("intermediate.dense", "mlp.fc1"),
        down=("output.dense", "mlp.fc2"),
    ),
}
_V2_NAMES = {
    **EMBEDDINGS,
    **layouts.blocks("encoder.layer", **_ATTENTION, **_SCALED, up="mlp.fc1", down="mlp.fc2"),
}
_FUSED_GATE = layouts.fused(
    ["blocks.{}.gate", "blocks.{}.up"],
    "encoder.layer.{}.mlp.weights_in.weight",
    "encoder.layer.{}.mlp.weights_in.bias",
)
_V2_GATED_NAMES = {
    **_V2_NAMES,
    **layouts.blocks("encoder.layer", down=("mlp.weights_out", "mlp.down_proj")),
    **{
        ours: (stored, "encoder.layer.{{}}.mlp.{2}_proj.{3}".format(*ours.split(".")))
        for ours, stored in _FUSED_GATE.items()
    },
}
_V3_NAMES = {
    **EMBEDDINGS,
    "patch.weight": Stored("embeddings.patch_embeddings.weight", layouts.flatten_kernel),
    "patch.bias": "embeddings.patch_embeddings.bias",
    "final_norm": "norm",
    **layouts.blocks(
        "layer",
        "model.layer",
        **{ours: names[1] for ours, names in _ATTENTION.items()},
        **_SCALED,
        **{part: f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    ),
}
STORED_REGISTERS = "stored_register_tokens"  # our key, for those that the model type lacks
_UNUSED = ("embeddings.mask_token", "pooler.")


def _tower(config: Config, shape: TransformerSpec, registers: int = 0) -> ImageTowerSpec:
    patch = configs.side(config, "patch_size")
    return ImageTowerSpec(
        shape,
        patch,
        LearnedPositions(configs.side(config, "image_size") // patch),
        class_token=True,
        registers=registers,
        pooling=ClassTokenPooling(),
    )


def _registers(config: Config, default: int) -> int:
    key = "num_register_tokens"
    return config.get(key, default) and configs.count(config, key, default)


def _names(config: Config, table: Table) -> Names:
    """A classifier keeps the tower under its model type, and its own head outside."""
    return Names((f"{config['model_type']}.", ""), table, _UNUSED)


def with_stored_registers(config: Config, weights: Weights) -> Config:
    """Before transformers had a type for registers, such checkpoints brought their own code."""
    has_signs = bool(config.get("auto_map") or config.get("num_register_tokens"))
    if config.get("model_type") == "dinov2" and (has_signs or weights.is_at_hand):
        with suppress(CheckpointError):  # reading the tower will say what is wrong
            stored = [name for name in weights.names() if name.endswith(".register_tokens")]
            return {**config, STORED_REGISTERS: sum(weights.shape(name)[1] for name in stored)}
    return config


def vit(config: Config) -> Architecture:
    config = {**_VIT_DEFAULTS, **config}
    without_bias = configs.qkv_without_bias(config.get("qkv_bias", True))
    tower = _tower(config, configs.read_transformer(config, without_bias=without_bias))
    preprocessing = stretched(configs.side(config, "image_size"), BILINEAR, HALVES, HALVES)
    model = image_encoder("ViT", tower, preprocessing, _names(config, _VIT_NAMES))
    # Google's are normalised by halves, and DINO's by ImageNet's statistics.
    return with_class_head(replace(model, has_usual_preprocessing=False), config, None)


def dinov2(config: Config) -> Architecture:
    registers = config.get(STORED_REGISTERS, 0)
    with_registers = config["model_type"] == "dinov2_with_registers"
    config = {**_V2_DEFAULTS, "patch_size": 16 if with_registers else 14, **config}
    gated, width = bool(config.get("use_swiglu_ffn")), configs.count(config, "hidden_size")
    config["intermediate_size"] = mlp_width = int(width * config["mlp_ratio"])
    if gated:
        config |= {"intermediate_size": -(-int(mlp_width * 2 / 3) // 8) * 8, "hidden_act": "silu"}
    without_bias = configs.qkv_without_bias(config.get("qkv_bias", True))
    shape = configs.read_transformer(config, gated=gated, without_bias=without_bias, **_DINO_BLOCKS)
    tower = _tower(config, shape, _registers(config, 4) if with_registers else registers)
    assert tower.positions is not None
    table = replace(tower.positions, any_grid=True)
    table = replace(table, resize="antialiased bicubic") if with_registers or registers else table
    preprocessing = Preprocessing(
        ResizeShortestEdge(square(256)), BICUBIC, IMAGENET_MEAN, IMAGENET_STD, crop=square(224)
    )
    names = _names(config, _V2_GATED_NAMES if gated else _V2_NAMES)
    model = image_encoder("DINOv2", replace(tower, positions=table), preprocessing, names)
    model = replace(model, aspects={"registers": str(registers or "")})
    return with_class_head(model, config, TokenPooling(("cls", "patches")))


def dinov3(config: Config) -> Architecture:
    config = {**_V3_DEFAULTS, "key_bias": False, **config}
    without_bias = tuple(p for p, key in _V3_BIASES.items() if not config.get(f"{key}_bias", True))
    gated = bool(config.get("use_gated_mlp"))
    shape = configs.read_transformer(config, gated=gated, without_bias=without_bias, **_DINO_BLOCKS)
    rotary = configs.rotary(config, shape, 100, centred=True)
    tower = replace(_tower(config, shape, _registers(config, 0)), positions=None, rotary=rotary)
    preprocessing = stretched(224, BILINEAR, IMAGENET_MEAN, IMAGENET_STD, rounds=False)
    return image_encoder("DINOv3", tower, preprocessing, _names(config, _V3_NAMES))
