"""Recognizes files that are not token shards, by name, first bytes or values, so that an error can say what they
are."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstride.data.base.errors import InputError
from longstride.data.formats.shard import Candidate

_CONVERT = "Make shards of its text or its input_ids with: longstride data prepare"
_AS_PARQUET = "Save its samples as Parquet, and make shards of that with: longstride data prepare"
_AS_NUMPY = "Save its ids with numpy.save."
_TEXT = "a text file. Text becomes tokens with: longstride data prepare"
_UNPACK = "Shards are read in place, so they must be uncompressed."
_BY_NAME = {
    r"\.mds(\.\w+)?$": f"a shard in Mosaic's MDS format, which is not read. {_AS_PARQUET}",
    r"\.tfrecords?(-[\d\w-]+)?$": f"a TFRecord file, which is not read. {_AS_PARQUET}",
    r"\.(jsonl?|txt|[ct]sv|md|ya?ml)$": _TEXT,
}
# A short magic number could be two tokens, so the fields that follow it are matched too.
_BY_CONTENT = {
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself. Fetch it with: git lfs pull",
    rb"MMIDIDX\0|TNTIDX\0": "a Megatron index, not a token file. Name the .bin, or the prefix that the two share.",
    rb"\x1f\x8b\x08[\0-\x1f]....[\0\x02\x04][\0-\x0d\xff]": f"compressed with gzip. {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"compressed with zstd. {_UNPACK}",
    rb"\xfd7zXZ\0|BZh[1-9]1AY&SY": f"compressed with xz or bzip2. {_UNPACK}",
    rb"PK\x03\x04.\0.[\0\x08][\0\x08]\0": f"a zip archive, such as a .npz or what torch.save writes. {_AS_NUMPY}",
    rb".{257}ustar(\0|  )": "a tar archive, such as WebDataset's. Unpack it.",
    rb"\x80([\4\5]\x95....\0{4}|\x02\x8a\nl\xfc|[\2\3][]}]q\0)": f"a pickle, which is never loaded. {_AS_NUMPY}",
    # A date as the magic number, a version, and zeros up to 1,024 bytes.
    rb"..[4-7]\x01.\0{3}.{120}\0{896}": "an llm.c file of an unknown kind, such as its model or tokenizer.",
    rb"\x89HDF\r\n": f"an HDF5 file. {_AS_NUMPY}",
    rb'....\0{4}\{"[\w.]': f"a safetensors file. {_AS_NUMPY}",
    rb"PAR1\x15": f"a Parquet file. {_CONVERT}",
    rb"ARROW1|\xff{4}...\0.\0\0\0": f"an Arrow file, as Hugging Face datasets saves them. {_CONVERT}",
    rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f": f"an ArrayRecord file. {_CONVERT}",
}
_CONTROL_BYTES = re.compile(rb"[\0-\x08\x0e-\x1f]")
_ONLY_BITS = re.compile(rb"[\0\x01]*+")
_HEADER_SIZES = (4, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024)
_LARGEST_VOCABULARY = 2**18
_NO_VOCABULARY_IS_LARGER = 2**22
_LEAST_EVIDENCE = 64


def refuse_other_formats(file: Candidate) -> None:
    named = (what for pattern, what in _BY_NAME.items() if re.search(pattern, file.name))
    shown = (what for pattern, what in _BY_CONTENT.items() if re.match(pattern, file.head, re.S))
    if what := next(named, None) or next(shown, None):
        raise InputError(f"{file.where} is {what}")


def refuse_headers(file: Candidate, width: int) -> None:
    """Refuses a raw shard that is text, or starts with offsets or a token count. Other headers go unnoticed."""
    words = np.frombuffer(file.head[:32].ljust(32, b"\0"), "<u4").tolist()
    if width > 1 and not _CONTROL_BYTES.search(file.head) and len(set(file.head)) > 8:
        raise InputError(f"{file.where} is {_TEXT}")
    table_end = 4 * (words[0] + 2)
    if table_end <= words[1] <= file.size == int.from_bytes(file.store.read(file.name, table_end - 4, 4), "little"):
        raise InputError(
            f"{file.where} starts with a table of offsets, as LitData's chunks and Mosaic's MDS shards do. "
            "LitData's are read if their index.json lies beside them."
        )
    sizes = {file.size - n * unit for n in words for unit in (1, width) if n >= _LEAST_EVIDENCE}
    for header in sorted(sizes.intersection(_HEADER_SIZES)):
        # In a small file a token may equal the count by chance, but is not followed by zeros.
        counts = [n for i, n in enumerate(words[: header // 4]) if n > _LARGEST_VOCABULARY or 0 in words[i + 1 : i + 2]]
        padded = header <= 32 or not any(file.head[header - 8 : header])
        if padded and any(n >= _LEAST_EVIDENCE and file.size - header in (n, n * width) for n in counts):
            raise InputError(
                f"{file.where} starts with a header of {header:,} bytes that counts its tokens, in a format that is "
                "not known. Cut the header off, or add the format."
            )


def refuse_mask(spans: Mapping[int, NDArray[Any]], where: str) -> None:
    if len(spans[0]) >= _LEAST_EVIDENCE and _ONLY_BITS.fullmatch(b"".join(span.tobytes() for span in spans.values())):
        raise InputError(f"{where} holds only zeros and ones, so it is a mask and not tokens. Leave it out.")


def refuse_other_values(spans: Mapping[int, NDArray[Any]], where: str, vocab_size: int | None) -> None:
    """Catch a mask, a table of offsets or a wrongly declared width in the samples of a file."""
    refuse_mask(spans, where)
    ids, content = spans[0], spans[0].tobytes()
    views = {width: np.frombuffer(content, f"<u{width}", len(content) // width) for width in (2, 4, 8)}
    for values in views.values():
        first = values[2:32].tolist()  # A count or two may come before them.
        if values.itemsize >= ids.itemsize and len(first) == 30 and _are_offsets(first, ids[4:32], values.itemsize):
            shown = ", ".join(map(str, values[:6]))
            raise InputError(f"{where} starts with a table of offsets, not tokens: its values only rise ({shown} ...).")
    if len(ids) < _LEAST_EVIDENCE:
        return
    for width, wide in reversed(views.items()):
        limit = 2**8 if width == 2 else _LARGEST_VOCABULARY
        if width > ids.itemsize and wide.max() < limit and np.count_nonzero(wide >= 4) > len(wide) // 2:
            raise _wrong_width(ids, where, "every second value is tiny", width)
    if ids.itemsize == 1 and np.count_nonzero(ids[::2] > ids[1::2].max()) >= 24:  # By chance, once in 2^24.
        raise _wrong_width(ids, where, "every second value is smaller", 2)
    huge = np.count_nonzero(ids >= max(vocab_size or 0, _NO_VOCABULARY_IS_LARGER)) if ids.itemsize > 2 else 0
    if huge > len(ids) // 2:
        raise _wrong_width(ids, where, "most values are larger than any vocabulary", ids.itemsize // 2)


def _are_offsets(values: list[int], ids: NDArray[Any], width: int) -> bool:
    """Whether values rise like offsets. Consecutive ids, as in a synthetic corpus, rise too and do not count."""
    if values != sorted(values) or (width > ids.itemsize and (ids[1:] > ids[:-1]).all()):
        return False
    return sum(after - before >= 4 for before, after in pairwise(values)) >= len(values) // 3


def _wrong_width(ids: NDArray[Any], where: str, clue: str, likely: int) -> InputError:
    return InputError(
        f"{where} is declared as {ids.dtype.name}, but {clue} ({', '.join(map(str, ids[:6]))} ...). "
        f"The width looks wrong: is its dtype uint{8 * likely}?"
    )
