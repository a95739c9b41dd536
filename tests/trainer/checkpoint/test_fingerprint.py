import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longstride.trainer.checkpoint.format.fingerprint import add, fingerprint, fingerprint_in_numpy, to_hex
from longstride.trainer.checkpoint.format.pieces import tile

taken = jax.jit(fingerprint)
VALUES = np.random.default_rng(0).normal(size=(3, 4, 6)).astype(np.float32)


def of(array, origin=None):
    return to_hex(np.asarray(taken(array, None if origin is None else np.array(origin, np.uint32))))


def test_the_function_is_frozen():
    assert of(np.arange(24, dtype=np.float32).reshape(2, 3, 4)) == "a36335a572b63b5f"
    assert of(jnp.arange(5, dtype=jnp.bfloat16)) == "ea8cc1157c4f65fa"
    assert of(np.int32(7)) == "582531c11021500c"


@pytest.mark.parametrize("chunk", [(1, 2, 3), (3, 4, 2), (2, 3, 6)])
def test_the_pieces_add_up_to_the_whole(chunk):
    pieces = list(tile([(0, size) for size in VALUES.shape], chunk, max_elements=1))
    lanes = [taken(VALUES[piece], np.array([part.start for part in piece], np.uint32)) for piece in pieces]
    assert len(pieces) > 1 and to_hex(add(lanes)) == of(VALUES)


@given(st.integers(0, VALUES.size - 1), st.integers(0, 31))
def test_any_flipped_bit_shows(element, bit):
    changed = VALUES.copy()
    changed.reshape(-1).view(np.uint32)[element] ^= np.uint32(1 << bit)
    assert of(changed) != of(VALUES)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16, np.int8, np.int32, bool])
def test_numpy_gives_the_same(dtype):
    for values, origin in ((VALUES * 50, (7, 0, 2**31)), (np.float32(3), ())):
        piece = np.asarray(values).astype(dtype)
        assert to_hex(fingerprint_in_numpy(piece, origin)) == of(piece, origin)


def test_position_counts():
    square = VALUES[:, :, :4]
    variants = [square, square[::-1], square.transpose(0, 2, 1), np.roll(square, 1, 2)]
    assert len({of(variant) for variant in variants}) == len(variants)
    assert of(np.zeros(4, np.float32)) != of(-np.zeros(4, np.float32))


def test_pieces_that_are_2_to_the_32_elements_apart_differ():
    assert of(VALUES, (0, 0, 0)) != of(VALUES, (2**16, 0, 0)) != of(VALUES, (0, 2**16, 0))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 3), st.integers(1, 4)), max_size=3), st.integers(1, 200))
def test_tiles_cover_a_region_once_within_their_bound(axes, max_elements):
    chunk = tuple(size for _, _, size in axes)
    bounds = [(first * size, (first + count) * size) for first, count, size in axes]
    covered = np.zeros([stop for _, stop in bounds], int)
    for piece in tile(bounds, chunk, max_elements):
        covered[piece] += 1
        assert covered[piece].size <= max(max_elements, np.prod(chunk))
    region = covered[tuple(slice(*bound) for bound in bounds)]
    assert (region == 1).all() and covered.sum() == region.size
