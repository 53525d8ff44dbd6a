"""Which path a card gets, and what happens when that path is faulty."""

import pytest
import torch
from support.gpu import slow, thorough
from support.measures import assert_close
from support.pictures import picture

from vitpack.backends.base import Dense, Norm, Rotary
from vitpack.backends.pytorch import choosing, self_check
from vitpack.backends.pytorch.portable import PortableBackend
from vitpack.spec import Packing

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
HOPPER, CUBLAS = "CUDA with Triton", "CUDA with cuBLAS and Triton"


@pytest.fixture
def choose(tuned, monkeypatch):
    """Chooses for a card, and makes the back end on the device at hand."""
    monkeypatch.setattr(choosing, "_CHECKED", {})
    monkeypatch.setattr(torch.version, "hip", None)

    def for_card(card, precision):
        def make(device, precision, graphs, trials=True):
            return tuned(card, precision, graphs, trials)

        real = torch.cuda.get_device_capability
        with monkeypatch.context() as patch:
            patch.setattr(choosing, "_tuned_cuda", make)
            patch.setattr(
                torch.cuda,
                "get_device_capability",
                lambda device: divmod(card, 10) if device.index is None else real(device),
            )
            return choosing.for_cuda("cuda", precision)

    return for_card


@pytest.fixture
def short_batches(monkeypatch):
    """The same kinds of batch, which the interpreter runs in a fraction of the time."""
    if not torch.cuda.is_available():
        mixed, full = ((1, 3),) * 3, ((2, 2),) * 3
        kinds = Packing(*mixed), Packing((2, 3), (1, 3), (2, 3)), Packing(*full, causal=True)
        monkeypatch.setattr(self_check, "_BATCHES", kinds)
        monkeypatch.setattr(self_check, "_TOKEN_BUDGET", 4)
        monkeypatch.setattr(self_check, "_MLP_WIDTH", 200)
        monkeypatch.setattr("vitpack.backends.cuda.graphs.BUDGETS", (6,))


@pytest.mark.parametrize(
    ("card", "asked", "name", "precision", "dtype"),
    [
        (70, "auto", "torch", "float32", torch.float32),
        (75, "auto", CUBLAS, "float16", torch.float16),
        (75, "int8", CUBLAS, "int8", torch.float16),
        (75, "float32", "torch", "float32", torch.float32),
        (80, "auto", CUBLAS, "bfloat16", torch.bfloat16),
        (89, "int8", CUBLAS, "int8", torch.bfloat16),
        (89, "int16", "torch", "int16", torch.float32),
        (90, "auto", HOPPER, "bfloat16", torch.bfloat16),
        (90, "fp8", HOPPER, "fp8", torch.bfloat16),
        (90, "int8", CUBLAS, "int8", torch.bfloat16),
        (100, "auto", HOPPER, "bfloat16", torch.bfloat16),
        (120, "auto", CUBLAS, "bfloat16", torch.bfloat16),
        (120, "fp8", HOPPER, "fp8", torch.bfloat16),
    ],
)
def test_what_each_card_gets(choose, monkeypatch, card, asked, name, precision, dtype):
    monkeypatch.setattr(choosing, "find_fault", lambda make: None)
    ops, reason = choose(card, asked)
    assert (ops.name, ops.precision, ops.dtype) == (name, precision, dtype)
    if name != "torch":
        assert "without graphs" in reason and type(ops._run).__name__ == "CheckedPath"


@pytest.mark.parametrize(
    ("card", "precision"),
    [(75, "auto"), slow(75, "int8"), slow(80, "auto"), slow(80, "int8"), slow(90, "fp8")],
)
def test_a_sound_path_passes(choose, short_batches, monkeypatch, card, precision):
    monkeypatch.setenv("VITPACK_CUDA_GRAPHS", "1")
    assert choose(card, precision).reason == "it passed its self-check, with graphs"


@thorough
def test_the_batches_of_the_real_check_pass(choose):
    assert choose(75, "auto").reason == "it passed its self-check, without graphs"


@pytest.mark.parametrize(
    ("rope", "words"), [(lambda *_: None, "relative error"), (None, "TypeError")]
)
def test_a_faulty_path_gives_way(choose, short_batches, monkeypatch, rope, words):
    monkeypatch.setattr("vitpack.backends.cuda.launches.rope", rope)
    with pytest.warns(UserWarning, match=f"{words}.*portable back end runs"):
        ops, reason = choose(75, "auto")
    assert (ops.name, ops.precision) == ("torch", "float32") and words in reason


def test_the_check_of_the_whole_meets_both_kinds_of_attention(tuned):
    ops = tuned(90)
    ops.token_budget = self_check._TOKEN_BUDGET
    kinds = {(ops._is_full(packing), packing.causal) for packing in self_check._BATCHES}
    assert len(kinds) == 4


@pytest.mark.parametrize("fault", ["wrong", "not finite", "raises"])
@pytest.mark.parametrize(
    ("card", "precision", "kernel"),
    [(90, "float16", "matmul"), slow(90, "fp8", "matmul"), (80, "int8", "int8_matmul")],
)
def test_a_fault_in_the_large_tile_is_found_on_a_small_batch(
    tuned, monkeypatch, card, precision, kernel, fault
):
    from vitpack.backends.cuda import launches

    def faulty(x, weight, then, tile):
        sound(x, weight, then, tile)
        if tile.rows == 128 and then.gated:
            if fault == "raises":
                raise RuntimeError("out of resource: shared memory")
            then.result[-1] *= 2 if fault == "wrong" else torch.nan

    sound, ops = getattr(launches, kernel), tuned(card, precision, trials=True)
    monkeypatch.setattr(launches, kernel, faulty)
    exact, x = PortableBackend(ops.device, precision), torch.randn(2, 72).to(ops.device)
    dense = Dense(torch.randn(80, 72) / 8, torch.randn(80), "silu", gated=True, quantize=True)
    with pytest.warns(UserWarning, match="self-check for linear on rows of 72") as caught:
        results = [ops.linear(x, ops.pack(dense)) for _ in range(2)]
        ops.linear(x, ops.pack(Dense(dense.weight, quantize=True)))
    assert [warning.category for warning in caught].count(UserWarning) == 1
    assert_close(results, [exact.linear(x, exact.pack(dense))] * 2, 5e-3)


@pytest.mark.parametrize("kernel", ["prepare_rows", "epilogue", "rope"])
def test_a_step_whose_kernel_is_faulty_still_gives_its_result(tuned, monkeypatch, kernel):
    def run(ops):
        up, down = ops.pack(Dense(weight, activation="gelu")), ops.pack(Dense(weight))
        stream = ops.add_linear(x, down, x.clone())
        q, k = ops.linear(stream, up, norm), ops.linear(stream, down)
        attended = ops.attention(q, k, x, Packing((4,), (4,), (4,)), 16, 0.25, rotary)
        return [ops.norm(ops.output_linear(attended, down, ops.flush_residual(stream)), norm)]

    ops, weight = tuned(75, trials=True), torch.randn(32, 32) / 6
    x, angles, gain = (torch.randn(shape).to(ops.device) for shape in ((4, 32), (4, 8), 32))
    norm, rotary = Norm(gain, None, 1e-5), Rotary(angles.cos(), angles.sin())
    monkeypatch.setattr(f"vitpack.backends.cuda.launches.{kernel}", None)
    with pytest.warns(UserWarning, match="portable back end runs that step"):
        assert_close(run(ops), run(PortableBackend(ops.device, "float32")), 5e-3)


def test_a_shortage_of_memory_is_no_fault(tuned, monkeypatch, recwarn):
    def cramped(*arguments):
        raise torch.OutOfMemoryError

    ops = tuned(80, trials=True)
    x = torch.randn(2, 8).to(ops.device)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr("vitpack.backends.cuda.launches.prepare_rows", cramped)
        ops.norm(x, Norm(x[0], None, 1e-5))
    ops.norm(x, Norm(x[0], None, 1e-5))
    assert list(ops._run._chosen.values()) == [ops._path] and not recwarn


def build_of(arguments, names):
    """What Triton compiles in: constants, types, and whether an address or a size divides by 16."""

    def part(name, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        if hasattr(value, "block_shape"):
            return value.base.dtype, tuple(value.block_shape)
        if name.endswith("_stride"):
            return value == 1, value % 16 == 0
        return None if name in ("rows", "epsilon") else value

    return tuple(part(*pair) for pair in zip(names, arguments, strict=True))


@pytest.mark.filterwarnings("error:the tuned CUDA path failed")
@pytest.mark.parametrize(
    ("card", "precision", "name"),
    [slow(75, "float16", "siglip"), slow(80, "int8", "pixtral"), (90, "bfloat16", "clip")],
)
def test_every_build_is_tried_first_and_no_batch_size_needs_another(
    tuned, load_on, zoo, monkeypatch, card, precision, name
):
    from vitpack.backends.cuda import checked, kernels

    ops, tried, used, in_trial = tuned(card, precision, trials=True), set(), set(), []
    find_fault, kind = checked.CheckedPath._find_fault, type(kernels.rope)
    launch = kind.run

    def trying(*arguments):
        in_trial.append(True)
        problem = find_fault(*arguments)
        in_trial.clear()
        return problem

    def recording(kernel, *arguments, grid, **options):
        build = kernel, build_of(arguments, kernel.arg_names), str(options)
        assert in_trial or build in tried
        (tried if in_trial else used).add(build)
        return launch(kernel, *arguments, grid=grid, **options)

    monkeypatch.setattr(checked.CheckedPath, "_find_fault", trying)
    monkeypatch.setattr(kind, "run", recording)
    model = load_on(ops, zoo(name).path)
    run = model.image_features if name == "pixtral" else model.embed_images
    run([picture(28, 28)])
    tried_at_first, used_at_first = set(tried), set(used)
    object.__setattr__(ops._path, "large_from", 1)  # as if the batch were huge
    run([picture(42, 14), picture(14, 14)])
    assert tried == tried_at_first and used
    assert (used > used_at_first) == (card > 75), "the large tile ran, where there is one"
