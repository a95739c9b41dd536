"""Near duplicates, by datatrove's MinHash: signatures for each part, then the pairs that agree in a band."""

import resource
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from datatrove.data import Document
from datatrove.pipeline.dedup.minhash import MinhashConfig, MinhashDedupBuckets, MinhashDedupSignature
from datatrove.utils.hashing import HashConfig
from numpy.typing import NDArray

from longstride.data.base import durable
from longstride.data.prepare.words import AnyScript, Hashes, hash_ngrams, hash_words, split_words

BANDS = 24
ROWS = 5
"""Two documents of Jaccard similarity s agree in some band with probability 1 - (1 - s^ROWS)^BANDS."""

Pairs = NDArray[np.int64]

_SHINGLES_AT_ONCE = 512
_PAIRS_AT_ONCE = 100_000
_SKETCH = np.dtype((np.uint16, BANDS * ROWS))
# The hash function is named only so that datatrove does not search all installed packages for xxhash.
_CONFIG = MinhashConfig(num_buckets=BANDS, hashes_per_bucket=ROWS, hash_config=HashConfig(hash_fc="sha1"))


class _Signatures(MinhashDedupSignature):  # type: ignore[misc]
    """datatrove's signatures, with shingles for any script and bounded memory. It also keeps a 16-bit sketch."""

    def __init__(self, folder: Path, ngram: int) -> None:
        super().__init__(str(folder), _CONFIG, language=AnyScript())
        self._ngram = ngram
        self.sketches = bytearray()

    def get_shingles(self, text: str) -> Hashes:
        self.sketches += bytes(_SKETCH.itemsize)
        return hash_ngrams(hash_words(split_words(text)), self._ngram).reshape(-1, 1)

    def get_signature(self, shingles: Hashes) -> list[list[int]]:
        scale, shift = self.parameters
        smallest = np.full(BANDS * ROWS, np.iinfo(np.uint64).max, np.uint64)
        for start in range(0, len(shingles), _SHINGLES_AT_ONCE):
            permuted = shingles[start : start + _SHINGLES_AT_ONCE] * scale + shift
            np.minimum(smallest, permuted.min(axis=0), out=smallest)
        # The shingles are well mixed already, so arithmetic modulo 2^64 serves, at a third of the cost of datatrove's
        # modulo 2^61 - 1. Its later stages take only values below that prime.
        signature = smallest >> np.uint64(4)
        self.sketches[-_SKETCH.itemsize :] = signature.astype(np.uint16).tobytes()
        return list(signature.reshape(BANDS, ROWS).tolist())


def sign(texts: Iterable[str], folder: Path, part: int, ngram: int) -> None:
    """Writes a part's MinHash signatures. An empty text keeps its number, and matches nothing."""
    step = _Signatures(folder / "signatures", ngram)
    step.run((Document(text, "") for text in texts), part)
    durable.write_bytes(_sketch_path(folder, part), bytes(step.sketches))
    for band in range(BANDS):
        durable.sync(folder / "signatures" / f"bucket_{band:03d}" / f"{part:05d}.minhash.sig")


def match(folder: Path, bands: Iterable[int]) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most_files != resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # A file of each part is open at once.
    step = MinhashDedupBuckets(str(folder / "signatures"), str(folder / "pairs"), config=_CONFIG, lines_to_buffer=256)
    for band in bands:
        step.run(None, band, BANDS)
        durable.sync(_pairs_path(folder, band))


def read_pairs(folder: Path, cuts: Sequence[int]) -> Pairs:
    """Each pair that agrees in a band, once, as the two documents' numbers in the whole input."""
    starts = np.array(cuts, np.int64)
    pairs = np.empty((0, 2), np.int64)
    for band in range(BANDS):
        places = np.fromfile(_pairs_path(folder, band), "<u4").reshape(-1, 2, 2)
        pairs = np.unique(np.concatenate([pairs, starts[places[..., 0]] + places[..., 1]]), axis=0)
    return pairs


def similarities(folder: Path, cuts: Sequence[int], pairs: Pairs) -> NDArray[np.float64]:
    """The Jaccard similarity of each pair, estimated from whole signatures."""
    documents = np.unique(pairs)
    sketches = np.empty(len(documents), _SKETCH)
    bounds = np.searchsorted(documents, cuts)
    for part in np.flatnonzero(np.diff(bounds)).tolist():
        here = slice(bounds[part], bounds[part + 1])
        sketches[here] = np.fromfile(_sketch_path(folder, part), _SKETCH)[documents[here] - cuts[part]]
    estimates = np.empty(len(pairs))
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        left, right = np.searchsorted(documents, pairs[start : start + _PAIRS_AT_ONCE]).T
        estimates[start : start + _PAIRS_AT_ONCE] = (sketches[left] == sketches[right]).mean(axis=1)
    return estimates


def _sketch_path(folder: Path, part: int) -> Path:
    return folder / "signatures" / f"{part:05d}.sketches"


def _pairs_path(folder: Path, band: int) -> Path:
    return folder / "pairs" / f"{band:05d}_00.dups"
