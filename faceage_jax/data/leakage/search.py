"""Finds nearly equal hashes without comparing all pairs. Stored runs' folds depend on every number here."""

import hashlib
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int, UInt8

from faceage_jax.data.leakage.perceptual_hash import SIZE

Hashes = UInt8[np.ndarray, "photos size"]
Rows = Int[np.ndarray, " rows"]
Pairs = Int[np.ndarray, "pairs 2"]

_HALF = 4 * SIZE  # Bits.
_ORDERS, _NEIGHBOURS = 64, 2  # Each hash is compared with this many on each side, in each order.
_KEY_BITS, _STEADY_BITS = 32, 128  # Keys draw on the start of each half, whose low frequencies change least.
_BLOCK = 2048  # Rows compared at once, so that they stay in the cache.


def near_pairs(ones: Hashes, others: Hashes | None, threshold: int) -> Pairs:
    """Finds the pairs of rows that differ in at most `threshold` bits. Without `others`, it searches within `ones`.

    For a crowd of similar hashes it returns only enough pairs to connect them, or to name each row of `ones`.
    """
    rows, distinct, first, which = _distinct(ones)
    if others is None:
        repeats = np.stack([first[which], rows], 1)
        pairs = np.sort(np.concatenate([first[_search(distinct, distinct, threshold)], repeats]), 1)
        return np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0)
    _, other_distinct, other_first, _ = _distinct(others)
    one, other = _search(distinct, other_distinct, threshold).T
    a_match = np.full(len(distinct), -1)
    a_match[one] = other_first[other]
    repeats = np.stack([rows, a_match[which]], 1)
    pairs = np.concatenate([np.stack([first[one], other_first[other]], 1), repeats])
    return np.unique(pairs[pairs[:, 1] >= 0], axis=0)


def distance(ones: Hashes, others: Hashes) -> Int[np.ndarray, " photos"]:
    """Returns the Hamming distance of each pair of rows, with one picture mirrored if that is closer."""
    words = np.bitwise_count(np.bitwise_xor(ones, others, order="C").view(np.uint64)).T.astype(np.int16, order="C")
    kept, inverted = words.reshape(2, SIZE // 16, -1).sum(1, np.int16)
    return kept + np.minimum(inverted, _HALF - inverted)


def _distinct(hashes: Hashes) -> tuple[Rows, Hashes, Rows, Rows]:
    """Returns the rows that are not blank, their sorted values, each value's first row, and each row's value."""
    rows = np.flatnonzero(hashes.any(1))
    whole = np.ascontiguousarray(hashes[rows]).view(f"V{SIZE}").ravel()
    _, first, which = np.unique(whole, return_index=True, return_inverse=True)
    return rows, hashes[rows[first]], rows[first], which


def _search(ones: Hashes, others: Hashes, threshold: int) -> Pairs:
    """Sorts by many different samples of the bits. In one of those orders, a copy lands beside its original."""
    if not len(ones) or not len(others):
        return np.empty((0, 2), int)
    found = []
    for (keys, order), (other_keys, other_order) in zip(_orders(ones), _orders(others), strict=True):
        for start in range(0, len(ones), _BLOCK):
            one = order[start : start + _BLOCK]
            block, places = ones.take(one, 0), np.searchsorted(other_keys, keys[start : start + _BLOCK])
            for step in range(-_NEIGHBOURS, _NEIGHBOURS + 1):
                other = other_order.take(places + step, mode="clip")
                near = distance(block, others.take(other, 0)) <= threshold
                found.append(one[near] * len(others) + other[near])
    return np.stack(np.divmod(np.unique(np.concatenate(found)), len(others)), 1)


def _orders(hashes: Hashes) -> Iterator[tuple[Int[np.ndarray, " rows"], Rows]]:
    """Yields the sorted keys and their rows, for one sample of the bits after another."""
    bits = np.unpackbits(np.ascontiguousarray(hashes.T), axis=0).reshape(2, _HALF, -1)
    for number in range(_ORDERS):
        # A hash shuffles alike in every version of every library.
        shuffled = np.argsort(np.frombuffer(hashlib.shake_128(bytes([number])).digest(4 * _STEADY_BITS), "<u4"))
        mirrored = bits[1, shuffled[-1]]  # XOR with this bit gives a picture and its mirror image one key.
        chosen = bits[:, shuffled[: _KEY_BITS // 2]]
        chosen[1] ^= mirrored
        keys = np.zeros(len(hashes), np.uint32)
        for digit in 2 * chosen[0] + chosen[1]:
            keys <<= 2
            keys |= digit
        # With the row in its low half, a plain sort is stable, and much faster than `argsort`.
        both = np.sort(keys.astype(np.int64) << 32 | np.arange(len(keys)))
        yield both >> 32, both & 0xFFFFFFFF
