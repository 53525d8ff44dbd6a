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
def matmul(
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
def _finish_tile(
    sums: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    results: tl.tensor,
    bias: tl.tensor,
    row_terms: tl.tensor,
    column_terms: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    RESULT_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """Stores a tile of a matmul, after int8's scales, bias, activation, gate and residual."""
    TILE_ROWS: tl.constexpr = sums.shape[0]
    TILE_COLUMNS: tl.constexpr = sums.shape[1]
    row = first_row + tl.arange(0, TILE_ROWS)
    column = first_column + tl.arange(0, TILE_COLUMNS)
    inside = column < COLUMNS
    if row_terms is not None:
        row_scale = tl.load(row_terms + 2 * row, row < rows, 0)[:, None]
        low = tl.load(row_terms + 2 * row + 1, row < rows, 0)[:, None]
        scale = tl.load(column_terms + column, inside, 0)[None, :]
        total = tl.load(column_terms + COLUMNS + column, inside, 0)[None, :]
        # Tensor cores take signed values, so each input's was stored less 128.
        x = ((sums + 128 * total.to(tl.int32)).to(tl.float32) * row_scale + total * low) * scale
    else:
        x = sums.to(tl.float32)
    if bias is not None:
        x += tl.load(bias + column, inside, 0).to(tl.float32)[None, :]
    if GATED:  # each gate lies beside its value
        gates, values = tl.split(tl.reshape(x, (TILE_ROWS, TILE_COLUMNS // 2, 2)))
        x = _activate(gates, ACTIVATION) * values
        column = first_column // 2 + tl.arange(0, TILE_COLUMNS // 2)
        inside = column < COLUMNS // 2
    else:
        x = _activate(x, ACTIVATION)
    corner = results + first_row.to(tl.int64) * RESULT_STRIDE
    at = corner + (tl.arange(0, TILE_ROWS)[:, None] * RESULT_STRIDE + column[None, :])
    stored = (row < rows)[:, None] & inside[None, :]
    if ACCUMULATE:
        x += tl.load(at, stored, 0)
    tl.store(at, x.to(results.dtype.element_ty), stored)


@triton.jit(do_not_specialize=["rows"])
def int8_matmul(
    inputs: tl.tensor,
    weights: tl.tensor,
    results: tl.tensor,
    bias: tl.tensor,
    row_terms: tl.tensor,
    column_terms: tl.tensor,
    rows: int,
    COLUMNS: tl.constexpr,
    RESULT_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    """One tile of `inputs @ weights.T`. Both are padded to whole tiles, so loads need no masks."""
    across = tl.cdiv(COLUMNS, TILE_COLUMNS)
    first_row = tl.program_id(0) // across * TILE_ROWS
    first_column = tl.program_id(0) % across * TILE_COLUMNS
    place = tl.arange(0, TILE_DEPTH)
    inputs += first_row.to(tl.int64) * DEPTH
    weights += first_column.to(tl.int64) * DEPTH
    in_inputs = tl.arange(0, TILE_ROWS)[:, None] * DEPTH + place[None, :]
    in_weights = tl.arange(0, TILE_COLUMNS)[None, :] * DEPTH + place[:, None]
    sums = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.int32)
    for step in range(0, DEPTH, TILE_DEPTH):
        a, b = tl.load(inputs + step + in_inputs), tl.load(weights + step + in_weights)
        sums = tl.dot(a, b, sums, out_dtype=tl.int32)
    _finish_tile(
        sums,
        first_row,
        first_column,
        results,
        bias,
        row_terms,
        column_terms,
        rows,
        COLUMNS,
        RESULT_STRIDE,
        ACTIVATION,
        GATED,
        ACCUMULATE,
    )


@triton.jit(do_not_specialize=["rows"])
def epilogue(
    products: tl.tensor,
    results: tl.tensor,
    bias: tl.tensor,
    row_terms: tl.tensor,
    column_terms: tl.tensor,
    rows: int,
    COLUMNS: tl.constexpr,
    RESULT_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Finishes one tile of a matmul from cuBLAS."""
    across = tl.cdiv(COLUMNS, TILE_COLUMNS)
    first_row = tl.program_id(0) // across * TILE_ROWS
    first_column = tl.program_id(0) % across * TILE_COLUMNS
    row = first_row + tl.arange(0, TILE_ROWS)[:, None]
    column = first_column + tl.arange(0, TILE_COLUMNS)[None, :]
    inside = (row < rows) & (column < COLUMNS)
    _finish_tile(
        tl.load(products + row.to(tl.int64) * STRIDE + column, inside, 0),
        first_row,
        first_column,
        results,
        bias,
        row_terms,
        column_terms,
        rows,
        COLUMNS,
        RESULT_STRIDE,
        ACTIVATION,
        GATED,
        ACCUMULATE,
    )


@triton.jit
def _hadamard(x: tl.tensor) -> tl.tensor:
    """Multiplies each block of 64 by the Hadamard matrix, in six rounds of butterflies."""
    SIZE: tl.constexpr = x.shape[0]
    first = tl.arange(0, 2)[None, :, None] == 0
    for bit in tl.static_range(6):
        pairs = tl.reshape(x, (SIZE >> (bit + 1), 2, 1 << bit))
        # A pair's sum less one is the other. On the bits that is exact, and costs one shuffle.
        bits = pairs.to(tl.int32, bitcast=True)
        other = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
        x = tl.reshape(other + tl.where(first, pairs, -pairs), (SIZE,))
    return x


@triton.jit
def _int8_levels(x: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """As `Int8Weight.multiply` rounds a row, less 128. Its scale and offset go to `terms`."""
    x = _hadamard(x)
    low = tl.minimum(tl.min(x), 0.0)
    # A maximum passes over NaN. An infinite scale leaves no result of the row finite.
    high = tl.maximum(tl.max(tl.where(x == x, x, float("inf"))), 0.0)
    scale = tl.div_rn(high - low, 255.0)
    tl.store(terms, scale)
    tl.store(terms + 1, low)
    inverse = tl.where(scale > 1e-30, tl.div_rn(1.0, tl.maximum(scale, 1e-30)), 0.0)
    # Adding 2^23 leaves the nearest integer, or at a tie the even one, in the lowest bits. Fused
    # with the product, it would break ties otherwise, so the launch turns fusion off.
    return ((x - low) * inverse + 8388608.0).to(tl.int32, bitcast=True) - 128


@triton.jit
def prepare_rows(
    inputs: tl.tensor,
    branch: tl.tensor,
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
    """One row, on its way into a matmul.

    A `branch` is first added to it in place. It is normalised if there is a `weight`, and
    quantized to int8 or fp8 if there are `scales`.
    """
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside = column < WIDTH
    x = tl.load(inputs + row * input_stride + column, inside, 0).to(tl.float32)
    if branch is not None:
        x += tl.load(branch + row * WIDTH + column, inside, 0).to(tl.float32)
        tl.store(inputs + row * input_stride + column, x, inside)
    if weight is not None:
        if bias is not None:
            x = tl.where(inside, x - tl.sum(x) / WIDTH, 0)
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * tl.load(weight + column, inside, 0)
        if bias is not None:
            x += tl.load(bias + column, inside, 0)
    if results.dtype.element_ty == tl.int8:
        x = _int8_levels(x, scales + 2 * row)
        inside = column < (WIDTH + 63) // 64 * 64
    elif scales is not None:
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
