"""A hash table for 64-bit keys that lie too far apart to index an array."""

import numpy as np

from torchitl._core.jit import jit

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio scatters regular keys well


@jit
def number_keys(keys: np.ndarray, codes: np.ndarray) -> int:
    """Number the distinct keys in order of appearance, and return how many there are."""
    distinct = np.empty_like(keys)
    done = size = 0
    bits, most_bits = 11, int(np.log2(len(keys))) + 3  # at most, a quarter holds every key
    while done < len(keys):
        slots = np.full(1 << bits, -1, np.int32)
        # Each collision is a mispredicted branch, so the table stays emptier while that is cheap.
        room = len(slots) // (16 if bits < min(most_bits, 20) else 4)
        _insert(distinct[:size], np.empty(size, np.int64), distinct, 0, room, slots)
        taken, size = _insert(keys[done:], codes[done:], distinct, size, room, slots)
        done += taken
        bits = min(bits + 3, most_bits)
    return size


@jit
def _insert(
    keys: np.ndarray,
    codes: np.ndarray,
    distinct: np.ndarray,
    size: int,
    room: int,
    slots: np.ndarray,
) -> tuple[int, int]:
    """Fill in `codes` until the table holds `room` keys. Returns how many, and its `size`."""
    shift, mask = np.uint64(64 - round(np.log2(len(slots)))), np.uint64(len(slots) - 1)
    for i in range(len(keys)):
        key = keys[i]
        slot = (key ^ (key >> np.uint64(29))) * _GOLDEN >> shift
        while slots[slot] >= 0 and distinct[np.uint32(slots[slot])] != key:
            slot = (slot + np.uint64(1)) & mask
        if slots[slot] < 0:
            if size == room:
                return i, size
            slots[slot] = size
            distinct[size] = key
            size += 1
        codes[i] = slots[slot]
    return len(keys), size
