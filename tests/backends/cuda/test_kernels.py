"""Each operation of the CUDA back end, against the portable one."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.gpu import slow
from support.measures import assert_close

from vitpack.backends.base import Dense, Norm, Rotary
from vitpack.backends.pytorch.portable import ACTIVATIONS, PortableBackend
from vitpack.backends.pytorch.quantized import Int8Weight, rotate
from vitpack.spec import Packing

# The interpreter computes in NumPy, which warns of what a GPU does silently.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
BOUNDS = {"float16": 3e-3, "bfloat16": 2e-2, "int8": 6e-3, "fp8": 3e-2}
WAYS = [
    (75, "float16"),
    (75, "int8"),
    (80, "bfloat16"),
    (80, "int8"),
    slow(90, "float16"),
    (90, "bfloat16"),
    (90, "fp8"),
]


def oracle(ops):
    return PortableBackend(ops.device, ops.precision if "8" in ops.precision else "float32")


def random(ops, *shape):
    return torch.randn(shape).to(ops.device)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("card", "precision"), WAYS)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "activation", "gated", "norm_kind", "large"),
    [
        *((3, 72, 130, activation, False, "layer", False) for activation in ACTIVATIONS),
        slow(1, 4304, 72, "silu", True, "rms", False),
        (2, 200, 72, "silu", True, "rms", False),
        (5, 588, 35, "gelu", True, None, True),
    ],
)
def test_products(
    tuned, card, precision, rows, inputs, outputs, activation, gated, norm_kind, large
):
    ops = tuned(card, precision)
    ops._run = replace(ops._path, large_from=0) if large else ops._path
    exact, bound = oracle(ops), BOUNDS[precision]
    x, gain, shift = random(ops, rows, inputs), random(ops, inputs), random(ops, inputs)
    weight = torch.randn(outputs * (1 + gated), inputs) * inputs**-0.5
    dense = Dense(weight, torch.randn(len(weight)) if norm_kind else None, activation, gated, True)
    norm = norm_kind and Norm(gain, shift if norm_kind == "layer" else None, 0.1)
    assert_close(
        ops.linear(x, ops.pack(dense), norm),
        exact.linear(x, exact.pack(dense), norm),
        bound * (1 + gated),
    )
    if norm:
        assert_close(ops.norm(x, norm), exact.norm(x, norm), 1e-5)
    plain, residual = Dense(weight, dense.bias, quantize=True), random(ops, rows, len(weight))
    expected = exact.output_linear(x, exact.pack(plain))
    assert_close(ops.output_linear(x, ops.pack(plain)), expected, bound)
    assert_close(
        ops.output_linear(x, ops.pack(plain), residual.clone()) - residual, expected, bound
    )


@pytest.mark.parametrize(
    ("card", "precision"), [slow(75, "int8"), slow(80, "int8"), (90, "float16")]
)
def test_a_product_of_several_tiles_each_way(tuned, card, precision):
    ops = tuned(card, precision)
    exact, x = oracle(ops), random(ops, 131, 136).half()
    dense = Dense(torch.randn(264, 136) / 12, torch.randn(264), quantize=True)
    expected = exact.output_linear(x, exact.pack(dense)) + 1
    for large_from in (0, torch.inf):
        path, canvas = (
            replace(ops._path, large_from=large_from),
            torch.ones(140, 280).to(ops.device),
        )
        path.output_linear(x, ops.pack(dense), canvas[:131, :264])
        assert_close(canvas[:131, :264], expected, BOUNDS[precision])
        assert (canvas[131:] == 1).all() and (canvas[:, 264:] == 1).all()


@pytest.mark.parametrize("width", [40, 64, 200])
def test_int8_has_the_values_of_its_definition(tuned, width):
    """Whole numbers rotate exactly in any order, so nothing excuses a difference."""
    from vitpack.backends.cuda import launches

    device, x = tuned(80, "int8").device, torch.randint(-99, 100, (6, width)).float()
    x[0], x[1], x[2] = 0, 0, 0
    x[1, 0] = 7  # in one block, nothing is below zero
    x[2, :3] = torch.tensor([255.0, 128, 127])  # a step of 2
    x[3] = 0
    x[3, :9:4] = torch.tensor([255.0, 254, 1])  # and ties
    rotated = rotate(x)
    low = rotated.amin(1, keepdim=True).clamp_max(0)
    step = (rotated.amax(1, keepdim=True).clamp_min(0) - low) / 255
    unrounded = (rotated - low) * torch.where(step > 0, 1 / step, 0)
    quantized, terms = launches.prepare_rows(x.to(device), None, torch.int8)
    assert torch.equal(quantized[:6].cpu().float() + 128, unrounded.round())
    assert torch.equal(terms.cpu(), torch.cat([step, low], dim=1))


def test_int8_rounds_a_tie_to_even(tuned):
    from vitpack.backends.cuda import launches

    wanted = torch.cat([torch.arange(63) + 0.5, torch.tensor([255.0])])[None]
    x = (rotate(wanted) / 64).to(tuned(80, "int8").device)
    quantized, _ = launches.prepare_rows(x, None, torch.int8)
    assert (quantized[0, :4].int() + 128).tolist() == [0, 2, 2, 4]


@pytest.mark.parametrize("card", [75, 80])
def test_int8_has_the_products_of_its_definition(tuned, card):
    ops, weight = tuned(card, "int8"), torch.randint(-99, 100, (70, 200)).float()
    x = torch.randint(-99, 100, (5, 200)).float().to(ops.device)
    ours = ops.output_linear(x, ops.pack(Dense(weight, quantize=True)))
    assert_close(ours, Int8Weight.of(weight.to(ops.device)).multiply(x), 1e-5)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_int8_hides_no_value_that_is_not_finite(tuned, value):
    ops = tuned(80, "int8")
    x, layer = random(ops, 3, 200), ops.pack(Dense(torch.randn(8, 200), quantize=True))
    x[1, 150] = value
    assert ops.output_linear(x, layer).isfinite().sum(1).tolist() == [8, 0, 8]


@pytest.mark.parametrize(("card", "precision"), [(75, "float16"), (75, "int8"), (90, "float16")])
def test_a_branch_is_added_once_whoever_reads_the_stream(tuned, card, precision):
    def run(ops):
        down, up = ops.pack(Dense(weight)), ops.pack(Dense(weight, quantize=True))
        stream = ops.add_linear(x, down, ops.add_linear(x, down, start.clone()))
        first, second = ops.linear(stream, up, norm), ops.linear(stream, up, norm)
        return [first, second, ops.flush_residual(stream).clone(), ops.flush_residual(stream)]

    ops, weight = tuned(card, precision), torch.randn(70, 70) / 8
    x, start, norm = random(ops, 4, 70), random(ops, 4, 70), Norm(random(ops, 70), None, 1e-5)
    assert_close(run(ops), run(oracle(ops)), 3 * BOUNDS[precision])


def test_the_residual_stream_holds_what_float16_cannot(tuned):
    ops = tuned(75)
    layer, start = ops.pack(Dense(torch.eye(8))), torch.full((2, 8), 1e6).to(ops.device)
    stream = ops.add_linear(torch.ones_like(start), layer, start)
    normed = ops.linear(stream, layer, Norm(torch.ones_like(start[0]), None, 0.0))
    assert (ops.flush_residual(stream) == 1_000_001).all() and (normed == 1).all()


def test_a_branch_may_be_too_large_for_float16(tuned):
    ops = tuned(75)
    layer, x = ops.pack(Dense(1000 * torch.eye(8))), torch.full((2, 8), 1000.0).to(ops.device)
    stream = ops.add_linear(x.half(), layer, torch.zeros_like(x))
    assert (ops.flush_residual(stream) == 1_000_000).all()


@pytest.mark.parametrize(("card", "head_dim"), [(75, 12), (75, 72), (90, 64)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("lengths", "visible"), [((9, 9), (9, 9)), ((1, 14, 7), (1, 14, 7)), ((9, 12), (3, 12))]
)
def test_attention_with_rotary_positions(tuned, card, head_dim, causal, lengths, visible):
    ops = tuned(card)
    ops.token_budget = 20  # which the first case fills
    q, k, v = random(ops, sum(lengths), 9 * head_dim).half().chunk(3, dim=1)
    angles = random(ops, sum(lengths), head_dim // 2)
    packing = Packing(lengths, visible, lengths, causal)
    rest = packing, head_dim, 0.2, Rotary(angles.cos(), angles.sin())
    expected = oracle(ops).attention(q, k, v, *rest)
    assert_close(ops.attention(q, k, v, *rest), expected, 5e-3)


def test_only_a_full_batch_gets_attention_that_plans(tuned, monkeypatch):
    ops, packed = tuned(90), []
    ops.token_budget, attend = 50, ops._calls.packed_attention
    monkeypatch.setattr(ops._calls, "packed_attention", lambda *a: packed.append(a) or attend(*a))
    for count, visible in [(1, 9), (2, 9), (3, 4), (4, 9), (5, 9), (5, 4)]:
        packed.clear()
        x, lengths = random(ops, 9 * count, 16), (9,) * count
        ops.attention(x, x, x, Packing(lengths, (visible,) * count, lengths), 16, 0.25)
        assert bool(packed) == ((count, visible) != (5, 9))


@pytest.mark.parametrize("capability", [(7, 5), (8, 0)])
def test_packed_attention_fits_pytorchs_operators(capability):
    """On tensors without values, which checks the arguments and shapes."""
    from vitpack.backends.cuda.device_calls import DeviceCalls

    calls = object.__new__(DeviceCalls)
    calls.capability = capability
    q, k = (torch.empty(rows, 2, 72, dtype=torch.float16, device="meta") for rows in (3, 30))
    bounds = torch.empty(4, dtype=torch.int32, device="meta")
    assert calls.packed_attention((q, k, k), (bounds, bounds), (1, 12), False, 0.1).shape == q.shape


def test_each_kernel_compiles():
    """For one card each. `make test-gpu` builds them in many shapes for all."""
    pytest.importorskip("triton", reason="Triton is not installed")
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), "--quick"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    built = {line.split(": ")[1] for line in result.stdout.splitlines()}
    assert built == {"prepare_rows", "epilogue", "rope", "matmul", "int8_matmul"}
