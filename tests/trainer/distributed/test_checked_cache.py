"""JAX's real cache, with no compression in place of zstd, which has no checksum either."""

import struct

import jax
import numpy as np
import pytest
from jax._src import compilation_cache, compiler

from longstride.trainer.distributed.checked_cache import check_cached_programs

FACTOR = 1234.5


@pytest.fixture
def scale(tmp_path, monkeypatch):
    """Runs a program as a new process would. Returns its result, and whether it had to be compiled."""
    compiled, really_compile = [], compiler.backend_compile_and_load
    monkeypatch.setattr(compiler, "backend_compile_and_load", lambda *a: compiled.append(1) or really_compile(*a))
    for name in ("compress_executable", "decompress_executable"):
        monkeypatch.setattr(compilation_cache, name, bytes)
    monkeypatch.setattr(compilation_cache, "_get_cache", compilation_cache._get_cache)
    settings = {"jax_compilation_cache_dir": str(tmp_path), "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: jax.config.values[name] for name in settings}

    def configure(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    def run(factor=FACTOR):
        compiled.clear()
        return float(jax.jit(lambda x: x * factor)(np.float32(1))), bool(compiled)

    configure(settings)
    check_cached_programs()
    yield run
    configure(before)


def flip_the_constant(entry, _):
    assert struct.pack("<f", FACTOR) in entry
    return entry.replace(struct.pack("<f", FACTOR), struct.pack("<f", -FACTOR))


@pytest.mark.parametrize(
    "damage",
    [
        flip_the_constant,
        lambda entry, _: bytes([entry[0] ^ 1]) + entry[1:],
        lambda entry, _: entry[:-1],
        lambda entry, _: b"",
        lambda _, other: other,
    ],
    ids=["a constant", "the checksum", "torn", "empty", "another program"],
)
def test_a_damaged_program_is_compiled_again_and_replaced(scale, tmp_path, caplog, damage):
    scale(2.0)
    (other,) = tmp_path.glob("*-cache")
    assert (scale(), scale()) == ((FACTOR, True), (FACTOR, False))
    (entry,) = set(tmp_path.glob("*-cache")) - {other}
    entry.write_bytes(damage(entry.read_bytes(), other.read_bytes()))

    assert (scale(), scale()) == ((FACTOR, True), (FACTOR, False))
    assert caplog.text.count(f"{entry} is damaged") == 1
