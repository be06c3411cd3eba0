"""The sizes at which one way of computing the sum takes over from another.

Read them as `thresholds.NAME`, so that tests can move them. Those of the numba back end are where
the two ways take equal time. Those for devices follow from counts of instructions and bytes, and
have not been measured.
"""

# The series costs the same per point whatever N is. It wins once the average point has this many
# partners, by dimension: N/2 within a set, and 2NM / (N + M) between two.
SERIES_MIN_PARTNERS = {1: 170, 2: 450}
# To pay for its set-up, a call needs this many times the square of that in pairs.
SERIES_SET_UP = 3.5
# It needs this many times the partners where float32 differences race its fine grid.
FINE_GRID_HANDICAP = {1: 1.6, 2: 3.5}
# And this fraction, for the totals of a batch of scalar sets, which take one call together.
BATCH_ADVANTAGE = 0.5
# It gives up when the points are so scattered that it has fewer than this many per grid cell.
SERIES_MIN_POINTS_PER_CELL = {1: 4, 2: 32}
# Small sets share one grid up to this many coordinates, at which it still fits the L2 cache.
COORDINATES_PER_GRID = 2**15
# On a line, the points between two nodes spread as one from this many on. It is compiled in.
CROWDED_POINTS_PER_GAP = 8

# From this many pairs on, it pays to order the points in space and skip tiles that are far apart.
SKIP_TILES_MIN_PAIRS = 2**27
# That takes at least this fraction of the pairs to be out of each other's reach.
SKIP_TILES_MIN_FRACTION = 0.6
# Up to two dimensions it pays from so many times fewer, and so many in the log domain.
PLANE_ADVANTAGE = 16
LOG_DOMAIN_ADVANTAGE = 32
# From this many in one box, points that lie far from the other set take the series too.
DISTANT_MIN_POINTS = 512

# Matrix products beat differences from this dimension, by bytes per register, and this many points.
PRODUCTS_MIN_DIMENSIONS = {32: 256, 64: 448}
PRODUCTS_MIN_POINTS = 192

# Against tiles, `two_pass.small_sets` saves the time of this many pairs in a call, and of two pairs
# for each coordinate of a point.
SMALL_MAX_PAIRS = 2**16
# These bound the length of its float32 sums, and its memory in pairs.
SMALL_MAX_POINTS, SMALL_MAX_KEPT = 768, 2**22

# The total of a single small set is quicker still by the direct path, up to these sizes.
ONE_PASS_MAX_POINTS, ONE_PASS_MAX_DIMENSIONS = 340, 96

# The two-pass path keeps its distances for the backward pass from this dimension on, and up to
# this many pairs, which bounds its memory.
KEEP_MIN_DIMENSIONS = 12
KEEP_MAX_PAIRS = 2**25

# Batches of so many matrices, each of fewer rows than this, are left to torch.
TINY_MATRIX, TINY_MATRIX_MIN_SETS = 10, 64
# So are eigenvalues without a gradient from this size on, as LAPACK's reduction works in blocks.
# It also uses threads, so with four or more it serves from the second size, which is unmeasured.
LAPACK_MIN_ROWS, THREADED_LAPACK_MIN_ROWS = 3500, 1024

# Waking a thread takes tens of microseconds, so it must be given several times that.
MIN_NANOSECONDS_PER_THREAD = 150_000

# On a device, a sum of up to this many pairs keeps its whole matrix, which bounds its memory.
WHOLE_MATRIX_MAX_PAIRS = {"cpu": 0, "gpu": 2**24}

# The torch back end uses matrix products from this dimension and this many pair coordinates on.
MATMUL_MIN_DIMENSIONS = {"cpu": 8, "gpu": 2}
MATMUL_MIN_ELEMENTS = {"cpu": 2**16, "gpu": 2**23}
# In a second derivative, a run of such products has at least this many rows.
MATMUL_MIN_ROWS = 256
# Elements in one of its temporary tiles.
TILE_ELEMENTS = {"cpu": 2**18, "gpu": 2**24}
# It uses its own series for scalars from this NM / (N + M) on.
LINE_MIN_PARTNERS = {"cpu": 256, "gpu": 2048}
# It hands a device's default width and MEE loss to the CPU up to so many samples and coordinates.
HOST_MAX_SAMPLES, HOST_MAX_ELEMENTS = 2**12, 2**17

# Up to this dimension, a row's coordinates and moments fit a Triton thread's registers.
TRITON_FEW_DIMENSIONS = 16
# Beyond it, a panel of the matrix holds this many pairs.
TRITON_PANEL_PAIRS = 2**25
# These Triton paths take more launches, which pay from so many pairs, and pair coordinates.
TRITON_SERIES_MIN_PAIRS = 2**30
TRITON_PRODUCTS_MIN_ELEMENTS = 2**27

# Up to this many coordinates, the arithmetic around a sum on the CPU is quicker in NumPy.
NUMPY_MAX_ELEMENTS = 2**15
