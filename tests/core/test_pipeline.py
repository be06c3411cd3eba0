"""The trimmed compiler frees what it allocates, and nothing that it borrows."""

import pytest

from tests.processes import output_of, start

_CODE = """
    import numpy as np
    from numba.core.runtime import rtsys
    from torchitl._core.jit import jit, jit_helper

    @jit_helper
    def borrowed(values):
        pair = values[0], values[1:]
        return pair[0][1] + pair[1][0, 1]

    @jit_helper
    def view(values):
        return values[1]

    @jit_helper
    def picked(values, rows):
        return values[rows][0, 1]

    @jit_helper
    def shifted(row):
        row[1:] = row[:-1]

    @jit_helper
    def listed(count):
        return len([k for k in range(count)])

    def total(given, rows):
        values = given.copy()
        row = view(values)
        found = borrowed(values) + picked(values, rows) + listed(4)
        shifted(row)
        return found + row[2]

    found = jit(total)(np.arange(6.0).reshape(2, 3), np.array([1]))
    counts = rtsys.get_allocation_stats()
    print(found, counts.alloc > 0, counts.alloc - counts.free)
"""


@pytest.mark.slow
def test_every_array_is_freed_once(tmp_path):
    process = start(_CODE, NUMBA_NRT_STATS="1", NUMBA_CACHE_DIR=str(tmp_path))
    assert output_of(process) == "17.0 True 0"
