"""Reads the tensors of a model, and dequantizes those in block-scaled fp8 or in mxfp4 to float32."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from longstride.data.base.errors import InputError
from longstride.tools.hf.family import Settings
from longstride.tools.hf.safetensors_files import DTYPES, Stored


class Place(NamedTuple):
    """Where a tensor is stored, and how."""

    stored: Stored
    name: str
    shape: tuple[int, ...]
    exact_dtype: str | None
    """The narrowest dtype of an export that holds its values. None if it cannot be read."""
    scales: Stored | None = None
    block: tuple[int, ...] = ()
    """In fp8, the shape that shares one scale."""
    part: tuple[int, slice] | None = None
    """Set if the tensor is a slice of a fused one: the expert's number, and the rows within that expert."""
    rest: tuple["Place", ...] = ()
    """Set if the tensor is a concatenation: the places of its other rows."""

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        if self.rest:
            return np.concatenate([each.read() for each in (self._replace(rest=()), *self.rest)])[rows]
        if self.part:
            expert, own = self.part
            return self._replace(part=None).read(slice(expert, expert + 1))[0, own][rows]
        values = self.stored.read(rows)
        if self.scales is None:
            return values
        with np.errstate(over="ignore", invalid="ignore"):  # The import refuses what is not finite, by name.
            if not self.block:
                return _from_mxfp4(values, self.scales.read(rows))
            scales = self.scales.read().astype(np.float32)[np.arange(self.stored.shape[0])[rows] // self.block[0]]
            for axis in range(1, values.ndim):
                scales = scales.take(np.arange(values.shape[axis]) // self.block[axis], axis)
            return np.asarray(np.multiply(scales, values, out=scales))


def with_scales(stored: Sequence[Stored], quantization: Settings) -> Iterator[Place]:
    """Pairs each quantized tensor with its scales. One without scales is left to be refused for its dtype."""
    by_name, method = {each.name: each for each in stored}, quantization.get("quant_method")
    places, used = [], set()
    for each in stored:
        plain = each.name.removesuffix("_blocks")
        if method == "fp8" and each.dtype in ("F8_E4M3", "F8_E5M2") and (scales := by_name.get(f"{plain}_scale_inv")):
            place = _fp8(each, scales, quantization.get("weight_block_size") or [128, 128])
        elif method == "mxfp4" and plain != each.name and (scales := by_name.get(f"{plain}_scales")):
            place = _mxfp4(each, scales, plain)
        else:
            place = Place(each, each.name, each.shape, DTYPES.get(each.dtype))
        places.append(place)
        used.add(place.scales)
    return (place for place in places if place.stored not in used)


def _fp8(values: Stored, scales: Stored, size: object) -> Place:
    if not (isinstance(size, list) and len(size) == 2 and all(type(n) is int and 0 < n < 2**31 for n in size)):
        raise InputError(f"quantization_config.weight_block_size should be two sizes, but it is {str(size)[:80]}.")
    block = (*[1] * (len(values.shape) - 2), *size)
    needed = tuple(math.ceil(length / each) for length, each in zip(values.shape, block, strict=False))
    if len(values.shape) < 2 or scales.shape != needed or scales.dtype not in (*DTYPES, "F8_E8M0"):
        raise InputError(
            f"{scales.name} is {scales.dtype}{list(scales.shape)}, but a weight of {list(values.shape)} in blocks of "
            f"{size} needs {list(needed)} floating-point scales. Is quantization_config.weight_block_size right?"
        )
    return Place(values, values.name, values.shape, "float32", scales, block)


def _mxfp4(blocks: Stored, scales: Stored, name: str) -> Place:
    if len(scales.shape) != 3 or blocks.shape != (*scales.shape, 16) or {blocks.dtype, scales.dtype} != {"U8"}:
        raise InputError(f"{blocks.name} and {scales.name} are not mxfp4, which has 16 bytes for each byte of scale.")
    experts, outputs, groups = scales.shape
    return Place(blocks, name, (experts, 32 * groups, outputs), "bfloat16", scales)


def _from_mxfp4(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """[experts, out, groups, 16] bytes to [experts, in, out]. A byte holds two values, the first in its low half."""
    values = np.stack([blocks & 15, blocks >> 4], axis=-1).view("float4_e2m1fn").astype(np.float32)
    values *= scales.view("float8_e8m0fnu").astype(np.float32)[..., None, None]
    return values.reshape(*blocks.shape[:2], -1).swapaxes(1, 2)
