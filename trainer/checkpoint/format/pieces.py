"""Reads a stored array a piece at a time, on one CPU, whatever mesh wrote it."""

import contextlib
import functools
import itertools
import math
import re
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts
from jaxlib import xla_client

from longstride.trainer.checkpoint.format.device_fingerprints import origin_of
from longstride.trainer.checkpoint.format.files import on_disk
from longstride.trainer.checkpoint.format.fingerprint import Lanes, add, fingerprint, fingerprint_in_numpy, to_hex
from longstride.trainer.checkpoint.format.records import DamageError
from longstride.trainer.checkpoint.format.stored import ARRAYS_FOLDER, StoredStep, stored_name
from longstride.trainer.distributed.peers import Peers

Index = tuple[slice, ...]
PIECE_BYTES = 16 << 20
_WORTH_COMPILING = 1 << 19
_IN_DATABASE = re.compile(r' in OCDBT database at local file "(\\.|[^"\\])*"')
_fingerprint = jax.jit(fingerprint)


class PieceReader:
    """`read` checks nothing, and `verify` checks a whole array against its fingerprint. A step behind a URL is read
    through a copy on disk, which lasts as long as the reader."""

    def __init__(self, stored: StoredStep) -> None:
        copy = contextlib.ExitStack()
        self.stored = stored
        self._path = copy.enter_context(on_disk(stored, Peers())).folder.path / ARRAYS_FOLDER
        self._context = ts.Context({"cache_pool#index": {"total_bytes_limit": PIECE_BYTES}})
        self._opened: dict[str, Any] = {}
        weakref.finalize(self, copy.close)

    def read(self, name: str, index: Index = ()) -> np.ndarray:
        with self._blaming(name):
            return np.asarray(self._open(name)[index].read().result())

    def pieces(self, name: str, region: Index | None = None) -> Iterator[Index]:
        """Cover the array, or a region of it, with pieces of bounded size that follow the stored chunks."""
        record = self.stored.arrays[name]
        with self._blaming(name):
            chunk = self._open(name).chunk_layout.read_chunk.shape or ()
        region = region or tuple(slice(None) for _ in record.shape)
        bounds = [part.indices(size)[:2] for part, size in zip(region, record.shape, strict=True)]
        return tile(bounds, chunk, PIECE_BYTES // jnp.dtype(record.dtype).itemsize)

    def fingerprint(self, name: str, regions: Iterable[Index | None] = (None,)) -> Lanes:
        pieces = (index for region in regions for index in self.pieces(name, region))
        return add(piece_fingerprint(self.read(name, index), index) for index in pieces)

    def verify(self, name: str) -> None:
        check_fingerprint(self.stored, name, to_hex(self.fingerprint(name)))

    def _open(self, name: str) -> Any:
        if name not in self._opened:
            files = {"driver": "file", "path": f"{self._path}/"}
            store = {"driver": "ocdbt", "base": files, "path": stored_name(name), "cache_pool": "cache_pool#index"}
            spec = {"driver": "zarr", "kvstore": store, "fill_missing_data_reads": False, "recheck_cached_data": "open"}
            array = ts.open(spec, open=True, read=True, context=self._context).result()
            record = self.stored.arrays[name]
            if (array.shape, array.dtype.name) != (record.shape, record.dtype):
                raise ValueError(f"it is stored as {array.dtype.name}{list(array.shape)}")
            self._opened[name] = array
        return self._opened[name]

    @contextlib.contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # TensorStore's one exception.
            raise DamageError(f"{self.stored.location}: array {name} cannot be read: {root_cause(error)}") from error


def tile(bounds: list[tuple[int, int]], chunk: tuple[int, ...], max_elements: int) -> Iterator[Index]:
    """Cut a box into tiles of whole chunks, as large as `max_elements` allows."""
    sizes = list(chunk)
    for axis in reversed(range(len(sizes))):
        start, stop = bounds[axis]
        sizes[axis] *= max(1, min(max_elements // math.prod(sizes), math.ceil((stop - start) / sizes[axis])))
    axes = [
        [slice(at, min(at + size, stop)) for at in range(start, stop, size)]
        for (start, stop), size in zip(bounds, sizes, strict=True)
    ]
    return itertools.product(*axes)


def piece_fingerprint(piece: np.ndarray, index: Index) -> Sequence[int]:
    if piece.size <= _WORTH_COMPILING:
        return fingerprint_in_numpy(piece, origin_of(index))
    with jax.set_mesh(None):
        return list(np.asarray(_fingerprint(jax.device_put(piece, _own_cpu()), origin_of(index))).tolist())


@functools.cache
def _own_cpu() -> Any:
    """A CPU device separate from JAX's own. On JAX's devices each piece would queue behind the training steps, and a
    job that uses only GPUs has no CPU device."""
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]


def check_fingerprint(stored: StoredStep, name: str, found: str) -> None:
    if found != (expected := stored.arrays[name].fingerprint):
        raise DamageError(f"{stored.location}: array {name} has fingerprint {found}, but {expected} was saved.")


def root_cause(error: BaseException) -> str:
    """The innermost message, without the specs, source lines and escaped paths that TensorStore adds."""
    while error.__cause__ is not None:
        error = error.__cause__
    message = str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0]
    return _IN_DATABASE.sub("", message)[:600] or type(error).__name__
