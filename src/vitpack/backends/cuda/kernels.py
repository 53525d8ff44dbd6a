"""The Triton kernels. Row counts are never compiled in, so one build serves every batch."""

import triton
import triton.language as tl


@triton.jit
def _activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    # The logistic ones are x / (1 + 2^y), with log2(e) folded into the constants.
    if KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        x = tl.fdiv(x, 1 + tl.exp2(x * (-2.302208198 - 0.102943240 * x * x)))
    elif KIND == "quick_gelu":
        x = tl.fdiv(x, 1 + tl.exp2(-2.455466960 * x))
    elif KIND == "silu":
        x = tl.fdiv(x, 1 + tl.exp2(-1.442695041 * x))
    return x


@triton.jit(do_not_specialize=["rows"])
def product(
    inputs: tl.tensor_descriptor,
    weights: tl.tensor_descriptor,
    results: tl.tensor_descriptor,
    bias: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    rows: int,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    """One tile of `inputs @ weights.T`, with scales, bias, activation, gate and residual."""
    across = tl.cdiv(COLUMNS, TILE_COLUMNS)
    first_row = tl.program_id(0) // across * TILE_ROWS
    first_column = tl.program_id(0) % across * TILE_COLUMNS
    sums = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for step in range(0, DEPTH, TILE_DEPTH):
        a, b = inputs.load([first_row, step]), weights.load([first_column, step])
        # Left alone, fp8 would be summed in the tensor cores' few bits over the whole depth.
        sums = tl.dot(a, b.T, sums, max_num_imprecise_acc=TILE_DEPTH)
    row = first_row + tl.arange(0, TILE_ROWS)
    column = first_column + tl.arange(0, TILE_COLUMNS)
    if row_scales is not None:
        sums *= tl.load(row_scales + row, row < rows, 0)[:, None]
        sums *= tl.load(column_scales + column, column < COLUMNS, 0)[None, :]
    if bias is not None:
        sums += tl.load(bias + column, column < COLUMNS, 0).to(tl.float32)[None, :]
    if GATED:  # each gate lies beside its value
        gates, values = tl.split(tl.reshape(sums, (TILE_ROWS, TILE_COLUMNS // 2, 2)))
        gated = _activate(gates, ACTIVATION) * values
        results.store([first_row, first_column // 2], gated.to(results.dtype))
    elif ACCUMULATE:
        results.store([first_row, first_column], results.load([first_row, first_column]) + sums)
    else:
        results.store([first_row, first_column], _activate(sums, ACTIVATION).to(results.dtype))


@triton.jit
def prepare_rows(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    results: tl.tensor,
    scales: tl.tensor,
    input_stride: int,
    result_stride: int,
    epsilon: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """One row: normalised if there is a `weight`, and quantized to fp8 if there are `scales`."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside = column < WIDTH
    x = tl.load(inputs + row * input_stride + column, inside, 0).to(tl.float32)
    if weight is not None:
        if bias is not None:
            x = tl.where(inside, x - tl.sum(x) / WIDTH, 0)
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * tl.load(weight + column, inside, 0)
        if bias is not None:
            x += tl.load(bias + column, inside, 0)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(x)), 1e-20) / 448
        tl.store(scales + row, scale)
        x *= 1 / scale
    tl.store(results + row * result_stride + column, x.to(results.dtype.element_ty), inside)


@triton.jit
def rope(
    queries: tl.tensor,
    keys: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    query_stride: int,
    key_stride: int,
    WIDTH: tl.constexpr,
    HALF_HEAD: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Applies one token's rotary position to all heads of its query and key, in place."""
    row, pair = tl.program_id(0).to(tl.int64), tl.arange(0, PAIRS)
    inside, angle = pair < WIDTH // 2, row * HALF_HEAD + pair % HALF_HEAD
    cosine, sine = tl.load(cosines + angle), tl.load(sines + angle)
    column = pair + pair // HALF_HEAD * HALF_HEAD
    for side in tl.static_range(2):
        at = (keys + row * key_stride if side else queries + row * query_stride) + column
        first, second = tl.load(at, inside, 0), tl.load(at + HALF_HEAD, inside, 0)
        tl.store(at, (first * cosine - second * sine).to(first.dtype), inside)
        tl.store(at + HALF_HEAD, (second * cosine + first * sine).to(first.dtype), inside)
