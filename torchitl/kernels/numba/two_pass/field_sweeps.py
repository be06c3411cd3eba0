"""The two compiled passes of `fields`, over a list of tiles, for every set of a batch.

y is the columns if `cross`, a second variable if `joint`, and otherwise x again. Weights, sums and
the gradients by them are (B, slot, points), with the points padded to whole blocks. A field's
channels are consecutive slots. `kept` is empty, or holds the squared distances between the passes.
Variable v has `points[v]` as its rows and `points[v + cross]` as its columns.
"""

from torchitl._core.jit import jit, jit_helper, not_unrolled
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.direct import strips
from torchitl.kernels.numba.direct.strips import LOG2_E, Place, columns_of, place_of, rows_of
from torchitl.kernels.numba.packing import add_unpacked, pack_points, packed_zeros, split_scale
from torchitl.kernels.numba.simd.lane_math import exp2, fma, full_block, sum_of_rows
from torchitl.kernels.numba.simd.lane_memory import (
    add_row,
    add_row_sums,
    aligned_zeros,
    load_block,
    load_column,
    load_row,
    store,
)
from torchitl.kernels.numba.simd.lanes import ROWS, lanes_of

Both = tuple[Array, Array]  # of x and of y


@jit
@not_unrolled
def add_fields(
    x: Array,
    y: Array,
    sigma_x: Array,
    sigma_y: Array,
    weights: Array,
    kept: Array,
    joint: bool,
    cross: bool,
    size: int,
    tiles: Array,
    sums: Array,
) -> None:
    """Add `Σ_j weights_j K_ij` for the kernel of x and, if `joint`, that of y and their product."""
    lanes, channels = lanes_of(x), weights.shape[1]
    stretched = sigma_x.shape[1] > 1, sigma_y.shape[1] > 1
    scratch = aligned_zeros((2, size // lanes, ROWS, lanes), x)
    kernels = aligned_zeros((3, size // lanes, ROWS, lanes), x)
    for s in range(len(x)):
        points, parts, nan_or_zero = pack_both(x, y, sigma_x, sigma_y, s, joint or cross)
        for tile in range(len(tiles)):
            start, end = columns_of(tiles, tile, size // lanes, points[1])
            for i in rows_of(tiles, tile, size, x.shape[1]):
                at = place_of(i, lanes, start, end, not cross)
                for v in range(1 + joint):
                    squared = kept[s, v, i // ROWS, at[2] :] if kept.size else scratch[v]
                    measure_distances(
                        points, v, cross, parts[v], stretched[v], y.shape[1], at, squared
                    )
                    _exponentiate(squared, strips.rate_of(parts[v], stretched[v]), at, v, kernels)
                for slot in range(sums.shape[1]):
                    field, channel = divmod(slot, channels)
                    add_to_rows(kernels[field], weights[s, channel], at, sums[s, slot])
                    if not cross:
                        add_to_columns(kernels[field], weights[s, channel], at, sums[s, slot])
        for slot in range(sums.shape[1]):
            for i in range(sums.shape[2]):
                sums[s, slot, i] += nan_or_zero


@jit
@not_unrolled
def add_gradients(
    x: Array,
    y: Array,
    sigma_x: Array,
    sigma_y: Array,
    weights: Array,
    kept: Array,
    joint: bool,
    cross: bool,
    by_fields: Array,
    size: int,
    tiles: Array,
    by_weights: Array,
    first_x: Array,
    first_y: Array,
    second: Array,
) -> None:
    """From the gradient by the fields, add to those results that are not empty.

    With c the gradient by a pair's exponent, they are the gradient by the weights, each point's
    `Σ c t`, and each variable's `Σ c |t|²`, (B, 2).
    """
    lanes, channels = lanes_of(x), weights.shape[1]
    stretched = sigma_x.shape[1] > 1, sigma_y.shape[1] > 1
    scratch = aligned_zeros((2, size // lanes, ROWS, lanes), x)
    kernels = aligned_zeros((3, size // lanes, ROWS, lanes), x)
    # Slot 0 of the totals takes the second moment, and the others take the first.
    firsts, slots_y = (first_x, first_y), 1 + first_y.shape[2]
    slots_x = 1 + first_x.shape[2]
    mirrors = (
        packed_zeros(size, slots_y if cross else slots_x, lanes, x),
        packed_zeros(size, slots_y * joint, lanes, x),
    )
    for s in range(len(x)):
        points, parts, nan_or_zero = pack_both(x, y, sigma_x, sigma_y, s, joint or cross)
        totals = (
            packed_zeros(x.shape[1], slots_x, lanes, sigma_x),
            packed_zeros(y.shape[1], slots_y, lanes, sigma_x),
        )
        for tile in range(len(tiles)):
            start, end = columns_of(tiles, tile, size // lanes, points[1])
            for i in rows_of(tiles, tile, size, x.shape[1]):
                at = place_of(i, lanes, start, end, not cross)
                for v in range(1 + joint):
                    squared = kept[s, v, i // ROWS, at[2] :] if kept.size else scratch[v]
                    if not kept.size:
                        measure_distances(
                            points, v, cross, parts[v], stretched[v], y.shape[1], at, squared
                        )
                    _exponentiate(squared, strips.rate_of(parts[v], stretched[v]), at, v, kernels)
                for slot in range(by_fields.shape[1] if by_weights.size else 0):
                    field, channel = divmod(slot, channels)
                    add_to_columns(kernels[field], by_fields[s, slot], at, by_weights[s, channel])
                    if not cross:
                        add_to_rows(kernels[field], by_fields[s, slot], at, by_weights[s, channel])
                _weigh(kernels, weights, by_fields, s, cross, at)
                for v in range(1 + joint):
                    rows, columns, terms = points[v], points[v + cross], kernels[v]
                    if second.size:
                        squared = kept[s, v, i // ROWS, at[2] :] if kept.size else scratch[v]
                        add_radial(terms, squared, at, totals[v])
                    if firsts[v].size and firsts[v + cross].size:
                        _add_first(rows, columns, at, terms, totals[v], mirrors[v], start)
                    elif firsts[v].size:
                        _add_first(rows, columns, at, terms, totals[v], None, start)
                    elif firsts[v + cross].size:
                        _add_first(rows, columns, at, terms, None, mirrors[v], start)
            for v in range(1 + joint):
                if firsts[v + cross].size:
                    strips.flush(mirrors[v], start, end, points[v].shape[1], totals[v + cross])
        for v in range(2):
            add_unpacked(totals[v], 1, parts[v], 1, nan_or_zero, s, firsts[v])
            for block in range(len(totals[v]) if second.size else 0):
                for lane in range(lanes):
                    second[s, v] += totals[v][block, 0, lane] * parts[v][0, 1, 0] + nan_or_zero


@jit_helper
def pack_both(
    x: Array, y: Array, sigma_x: Array, sigma_y: Array, s: int, distinct: bool
) -> tuple[Both, Both, float]:
    parts = split_scale(sigma_x, s, x.shape[2]), split_scale(sigma_y, s, y.shape[2])
    first, second, nan_or_zero = x, y, 0.0
    for v in range(1 + distinct):  # as a loop, the packing is compiled once
        second, own = pack_points((x, y)[v], s, parts[v], lanes_of(x), x)
        first, nan_or_zero = first if v else second, nan_or_zero + own
    return (first, second), parts, nan_or_zero


@jit_helper
def measure_distances(
    points: Both,
    v: int,
    cross: bool,
    parts: Array,
    stretched: bool,
    count: int,
    at: Place,
    strip: Array,
) -> None:
    strips.scaled_distances(points[v], points[v + cross], parts, stretched, at, strip)
    strips.drop_absent(count, None, at, strip)
    if not cross and at[0] == at[2]:
        strips.drop_diagonal_and_below(at, strip)


@jit_helper
def _exponentiate(squared: Array, rate: float, at: Place, v: int, kernels: Array) -> None:
    """The second variable also brings the product of the two kernels."""
    for j in range(at[3] - at[2]):
        kernel = exp2(load_block(squared, (j, 0, 0)) * (-rate * LOG2_E))
        store(kernels, (v, j, 0, 0), kernel)
        if v:
            store(kernels, (2, j, 0, 0), kernel * load_block(kernels, (0, j, 0, 0)))


@jit_helper
def add_to_rows(strip: Array, values: Array, at: Place, sums: Array) -> None:
    """Add the strip times the columns' values."""
    block, lane, first, end = at
    lanes, total = lanes_of(strip), full_block(strip, 0)
    for j in range(first, end):
        total = fma(load_block(strip, (j - first, 0, 0)), load_row(values, (j * lanes,)), total)
    add_row_sums(sums, (block * lanes + lane,), total)


@jit_helper
def add_to_columns(strip: Array, values: Array, at: Place, sums: Array) -> None:
    """Add the strip's transpose times the rows' values."""
    block, lane, first, end = at
    lanes = lanes_of(strip)
    of_rows = load_column(values, (block * lanes + lane,))
    for j in range(first, end):
        add_row(sums, (j * lanes,), sum_of_rows(load_block(strip, (j - first, 0, 0)) * of_rows))


@jit_helper
def _weigh(
    kernels: Array, weights: Array, by_fields: Array, s: int, cross: bool, at: Place
) -> None:
    """Turn each variable's kernel into the gradient by its exponent, in place. The joint field
    comes last, and adds to both."""
    block, lane, first, end = at
    lanes, channels = lanes_of(kernels), weights.shape[1]
    i = block * lanes + lane
    for field in range(by_fields.shape[1] // channels):
        for j in range(first, end):
            total = full_block(kernels, 0)
            for channel in range(channels):
                slot = field * channels + channel
                of_columns = load_row(weights, (s, channel, j * lanes))
                total = fma(load_column(by_fields, (s, slot, i)), of_columns, total)
                if not cross:
                    of_columns = load_row(by_fields, (s, slot, j * lanes))
                    total = fma(load_column(weights, (s, channel, i)), of_columns, total)
            total = total * load_block(kernels, (field, j - first, 0, 0))
            if field < 2:
                store(kernels, (field, j - first, 0, 0), total)
            for v in range(2 if field == 2 else 0):
                own = (v, j - first, 0, 0)
                store(kernels, own, load_block(kernels, own) + total)


@jit_helper
def _add_first(
    x: Array,
    y: Array,
    at: Place,
    terms: Array,
    totals: Array | None,
    mirror: Array | None,
    start: int,
) -> None:
    strips.add_moment(x, y, None, None, at, terms, totals, mirror, start)


@jit_helper
def add_radial(terms: Array, squared: Array, at: Place, totals: Array) -> None:
    total = full_block(terms, 0)
    for j in range(at[3] - at[2]):
        distances = strips.finite(load_block(squared, (j, 0, 0)))
        total = fma(load_block(terms, (j, 0, 0)), distances, total)
    add_row_sums(totals, (at[0], 0, at[1]), total)
