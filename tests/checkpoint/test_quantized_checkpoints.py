"""Checkpoints that compressed-tensors and bitsandbytes wrote, against those libraries' expansion."""

import copy
import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from support import zoo as zoo_module
from support.editing import copy_of
from support.measures import assert_close, error
from support.pictures import AWKWARD

import vitpack

IMAGES = AWKWARD[:2]
SHAPE = {**zoo_module.FIXED, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def llava():
    return zoo_module.randomise(
        zoo_module.llava(hf.CLIPVisionConfig(**SHAPE), vision_feature_layer=-1)
    )


def check(folder, expanded, original, zoo):
    processor = zoo("llava").processor
    processor.save_pretrained(folder)
    expected, unquantized = (
        list(map(zoo_module.Saved(folder, model, processor).features, IMAGES))
        for model in (expanded, original)
    )
    assert error(expected, unquantized) > 1e-3
    stored = load_file(folder / "model.safetensors")
    tower = [tensor for name, tensor in stored.items() if "vision" in name]
    assert any(not t.is_floating_point() or t.element_size() == 1 for t in tower)
    assert_close(vitpack.load(folder, precision="float32").image_features(IMAGES), expected)
    assert error(vitpack.load(folder, precision="int8").image_features(IMAGES), expected) < 0.1


def compress(original, folder, weights):
    """Returns the model that the library's own rounding gives."""
    ct = pytest.importorskip("compressed_tensors", reason="compressed-tensors is not installed")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model, expanded = copy.deepcopy(original), copy.deepcopy(original)
    arguments = quantization.QuantizationArgs(**weights)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    config = quantization.QuantizationConfig(
        config_groups={"all": scheme}, ignore=["lm_head", "re:.*language_model.*"]
    )
    quantization.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            down, across = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
            blocks = layer.weight.data.unflatten(1, (across, -1)).unflatten(0, (down, -1))
            scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
            layer.weight_scale.data = scale.reshape(layer.weight_scale.shape)
            layer.weight_zero_point.data = zero.reshape(layer.weight_scale.shape)
            expanded.get_submodule(name).weight.data = quantization.fake_quantize(
                layer.weight.data, layer.weight_scale, layer.weight_zero_point, arguments
            )
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return expanded


@pytest.mark.parametrize(
    "weights",
    [
        {"num_bits": 8, "strategy": "channel"},
        {"num_bits": 8, "strategy": "tensor", "symmetric": False},
        {"num_bits": 8, "type": "float", "strategy": "channel"},
        {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [32, 32]},
        {"num_bits": 4, "strategy": "group", "group_size": 32},
        {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False},
    ],
    ids=str,
)
def test_compressed_tensors(llava, zoo, tmp_path, weights):
    check(tmp_path, compress(llava, tmp_path, weights), llava, zoo)


def test_compressed_tensors_in_other_widths_are_refused(llava, tmp_path):
    compress(llava, tmp_path, {"num_bits": 2, "strategy": "channel"})
    with pytest.raises(vitpack.CheckpointError, match=r"compressed-tensors in \[2\] bits"):
        vitpack.load(tmp_path, towers=["image"])


def with_bitsandbytes(original, folder, **settings):
    bnb = pytest.importorskip("bitsandbytes", reason="bitsandbytes is not installed")
    original.save_pretrained(folder / "plain")
    config = hf.BitsAndBytesConfig(**settings)
    model = type(original).from_pretrained(
        folder / "plain", quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(folder)
    expanded = copy.deepcopy(original)
    for name, layer in model.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            # As one row: its AVX-512 kernel takes the wrong scales where a block spans two.
            state = layer.weight.quant_state
            shape, state.shape = state.shape, (1, state.shape.numel())
            weight = bnb.functional.dequantize_4bit(layer.weight.data, state).reshape(shape)
        elif isinstance(layer, bnb.nn.Linear8bitLt):
            weight = bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
        else:
            continue
        expanded.get_submodule(name).weight.data = weight.float()
    return expanded


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_8bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    ],
    ids=str,
)
def test_bitsandbytes(llava, zoo, tmp_path, settings):
    check(tmp_path, with_bitsandbytes(llava, tmp_path, **settings), llava, zoo)


def test_bitsandbytes_fp4_is_refused(llava, tmp_path):
    with_bitsandbytes(llava, tmp_path, load_in_4bit=True, bnb_4bit_quant_type="fp4")
    with pytest.raises(vitpack.CheckpointError, match="bitsandbytes fp4"):
        vitpack.load(tmp_path, towers=["image"])


@pytest.mark.parametrize("where", ["language_model", "vision_tower"])
def test_another_scheme_matters_only_in_the_tower(zoo, tmp_path, where):
    def quantize(weights):
        for name in [name for name in weights if where in name and name.endswith("q_proj.weight")]:
            weights[name.replace(".weight", ".qweight")] = weights.pop(name).to(torch.int32)
            weights[name.replace(".weight", ".scales")] = torch.ones(4)

    saved = zoo("llava")
    awq = {"quantization_config": {"quant_method": "awq"}}
    model = vitpack.load(
        copy_of(saved, tmp_path / "m", quantize, lambda c: c | awq), precision="float32"
    )
    if where == "language_model":
        assert_close(model.image_features(IMAGES), list(map(saved.features, IMAGES)))
    else:
        with pytest.raises(vitpack.CheckpointError, match="quantized with awq"):
            model.image_features(IMAGES)


@pytest.mark.parametrize("library", ["compressed-tensors", "bitsandbytes"])
def test_scales_along_the_wrong_axis_are_refused(llava, tmp_path, library):
    if library == "bitsandbytes":
        with_bitsandbytes(llava, tmp_path, load_in_8bit=True)
    else:
        compress(llava, tmp_path, {"num_bits": 8, "strategy": "channel"})
    config = json.loads((tmp_path / "config.json").read_text())
    state = load_file(tmp_path / "model.safetensors")
    name = next(
        k for k in state if "vision" in k and k.endswith(("q_proj.SCB", "q_proj.weight_scale"))
    )
    with pytest.raises(vitpack.CheckpointError, match=r"q_proj\.weight is .*malformed.*\[1, 128\]"):
        vitpack.from_weights(config, state | {name: state[name].reshape(1, -1)})
