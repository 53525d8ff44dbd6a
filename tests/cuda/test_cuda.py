import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.measures import assert_close, cosines, error
from support.pictures import AWKWARD, picture
from support.vocabularies import TEXTS
from support.zoo import FAMILIES, POOLED, WITH_TEXT

import vitpack
from vitpack import backends
from vitpack.backends.base import Dense, Norm, Rotary
from vitpack.backends.pytorch import choosing
from vitpack.backends.pytorch.portable import ACTIVATIONS, PortableBackend
from vitpack.engine import EmbedImages, EmbedTexts
from vitpack.spec import Packing

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
BOUNDS = {"float16": 3e-3, "bfloat16": 2e-2, "fp8": 3e-2}


def oracle(ops):
    return PortableBackend(ops.device, "fp8" if ops.precision == "fp8" else "float32")


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "activation", "gated", "norm_kind"),
    [
        *((70, 72, 130, activation, False, "layer") for activation in ACTIVATIONS),
        (1, 4304, 72, "silu", True, "rms"),
        (33, 588, 35, "gelu", True, None),
        (520, 40, 3200, "gelu_tanh", False, None),
    ],
)
def test_products(tuned, precision, rows, inputs, outputs, activation, gated, norm_kind):
    torch.manual_seed(0)
    ops = tuned(precision)
    exact, (x, gain, shift) = (
        oracle(ops),
        (torch.randn(s, device=ops.device) for s in ((rows, inputs), inputs, inputs)),
    )
    weight = torch.randn(outputs * (1 + gated), inputs) * inputs**-0.5
    dense = Dense(weight, torch.randn(len(weight)) if norm_kind else None, activation, gated, True)
    norm = norm_kind and Norm(gain, shift if norm_kind == "layer" else None, 0.1)
    assert_close(
        ops.linear(x, ops.pack(dense), norm),
        exact.linear(x, exact.pack(dense), norm),
        BOUNDS[precision] * (1 + gated),
    )
    if norm:
        assert_close(ops.norm(x, norm), exact.norm(x, norm), 1e-5)
    plain, residual = (
        Dense(weight, dense.bias, quantize=True),
        torch.randn(rows, len(weight), device=ops.device),
    )
    expected = exact.output_linear(x, exact.pack(plain))
    assert_close(ops.output_linear(x, ops.pack(plain)), expected, BOUNDS[precision])
    assert_close(
        ops.output_linear(x, ops.pack(plain), residual.clone()) - residual,
        expected,
        BOUNDS[precision],
    )


@pytest.mark.parametrize("head_width", [12, 64, 72])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("lengths", "visible"), [((9, 9), (9, 9)), ((1, 40, 7), (1, 40, 7)), ((9, 12), (3, 12))]
)
def test_attention_with_rotary_positions(tuned, head_width, causal, lengths, visible):
    ops = tuned()
    q, k, v = torch.randn(sum(lengths), 9 * head_width, device=ops.device).half().chunk(3, dim=1)
    angles = torch.randn(sum(lengths), head_width // 2, device=ops.device)
    rest = (
        Packing(lengths, visible, lengths, causal),
        head_width,
        0.2,
        Rotary(angles.cos(), angles.sin()),
    )
    expected = oracle(ops).attention(q, k, v, *rest)
    assert_close(ops.attention(q, k, v, *rest), expected, 5e-3)


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_kernels_compile(tuned, architecture):
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(architecture)]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert result.stdout == "built\n", result.stderr[-3000:]


@pytest.mark.parametrize("name", [*FAMILIES, "hunyuan", "mistral3"])
def test_a_model_of_each_family(tuned, load_on, zoo, name):
    saved, images = zoo(name), AWKWARD[:2]
    model, narrow = load_on(tuned(), saved.path), saved.cast(torch.float16)
    exact = list(map(saved.features, images))
    assert error(model.image_features(images), exact) <= 1.5 * error(
        list(map(narrow.features, images)), exact
    )
    if name in POOLED:
        assert_close(
            model.embed_images(images, normalize=False), list(map(saved.vector, images)), 5e-3
        )
    if name in WITH_TEXT:
        assert_close(
            model.embed_texts(TEXTS[:2], normalize=False), saved.text_vectors(TEXTS[:2]), 5e-3
        )


@pytest.mark.parametrize("name", ["siglip", "pixtral"])
def test_fp8(tuned, load_on, zoo, name):
    ours = load_on(tuned("fp8"), zoo(name).path).image_features(AWKWARD[:1])
    assert 0.99 <= cosines(ours[0], zoo(name).features(AWKWARD[0])).mean() < 0.99999


def test_a_graph_replays_with_other_lengths(tuned, load_on, zoo):
    ops = tuned(graphs=True)
    graphed, saved = load_on(ops, zoo("pixtral").path), zoo("pixtral")
    wide, square = picture(84, 28), picture(28, 28)
    calls = [[wide, square], [square, wide], [square] * 4]  # one total, cut three ways
    with torch.inference_mode():  # as an engine may warm up
        graphed.image_features(square)
    results = [graphed.image_features(images) for images in calls]
    for images, features in zip(calls, results, strict=True):
        assert_close(features, list(map(saved.features, images)), 5e-3)
    assert len(ops._graphs._graphs) == 1


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40).map(tuple))
def test_a_batch_gets_the_smallest_graph_that_holds_it(tuned, lengths):
    from vitpack.backends.cuda import graphs

    holding = [b for b in graphs.BUDGETS if b >= sum(lengths) and len(lengths) <= graphs.MOST_ITEMS]
    assert graphs.budget_for(Packing(lengths, lengths, lengths)) == min(holding, default=None)
    assert graphs.budget_for(Packing(lengths, (0, *lengths[1:]), lengths)) is None


@pytest.mark.parametrize("fault", [None, "wrong", "raises"])
def test_the_self_check(tuned, monkeypatch, recwarn, fault):
    monkeypatch.setattr(choosing, "_CHECKED", {})
    ops = tuned(graphs=True)
    if ops.device.type == "cpu":  # the interpreter would take minutes
        monkeypatch.setattr("vitpack.backends.pytorch.self_check._LARGE_BATCH", (9, 20))
    if fault:
        monkeypatch.setattr(
            "vitpack.backends.cuda.launches.rope", (lambda *_: None) if fault == "wrong" else None
        )
    chosen, reason = choosing.checked(lambda: ops, ops.device, "float16", True)
    warned = any("portable back end runs" in str(warning.message) for warning in recwarn)
    assert (chosen is ops, warned) == (not fault, bool(fault))
    assert {None: "passed", "wrong": "relative error", "raises": "TypeError"}[fault] in reason


def test_running_out_of_memory_halves_the_budget(zoo, monkeypatch):
    monkeypatch.setenv("VITPACK_BACKEND", "torch")
    model, images = (
        vitpack.load(zoo("siglip").path, precision="float32"),
        [picture(seed=n) for n in range(20)],
    )
    expected, tower, room = model.embed_images(images), model._engine.image_tower(), [5]
    pooled, budget = tower.pooled, model._engine.ops.token_budget

    def cramped(batch):
        if len(batch) > room[0]:
            raise torch.OutOfMemoryError
        return pooled(batch)

    monkeypatch.setattr(tower, "pooled", cramped)
    assert_close(model.embed_images(images), expected, 1e-5)
    assert model._engine.ops.token_budget == budget // 2
    room[0] = 0
    with pytest.raises(vitpack.VitpackError, match="no memory for one input"):
        model.embed_images(images)


@needs_gpu
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_the_tuned_path_is_chosen(precision):
    expected = "CUDA with Triton" if torch.cuda.get_device_capability() >= (9, 0) else "torch"
    assert backends.choose_backend("cuda", precision).backend.name == expected


@needs_gpu
@pytest.mark.parametrize("name", ["clip", "naflex"])
def test_a_forward_pass_never_waits_for_the_gpu(tuned, load_on, zoo, name):
    model = load_on(tuned("bfloat16"), zoo(name).path)
    model.classify(AWKWARD[0], ["warm"])
    engine = model._engine
    images = [engine.prepare(EmbedImages(), image) for image in AWKWARD]
    texts = [engine.prepare(EmbedTexts(), text) for text in TEXTS]
    torch.cuda.set_sync_debug_mode("error")
    try:
        pending = engine.run(EmbedImages(), images), engine.run(EmbedTexts(), texts)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(list(rows)) for rows in pending] == [len(images), len(texts)]
