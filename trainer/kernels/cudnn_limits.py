"""Which attention cuDNN can compute, and how much workspace its backward pass takes. Imports no JAX.

`make gpu-compile` checks both against the real library.
"""

from typing import NamedTuple

from longstride.trainer.config.model import ModelConfig

WORKSPACE_LIMIT = 2**33
"""The most bytes of scores in one deterministic call. It is fixed, because the calls' sizes decide the rounding."""
FEWEST_SLOTS = 2
"""With fewer slots in a row than this, JAX treats a call as not packed."""
MOST_UNROLLED = 4
"""Up to this many chunks are unrolled, each with calls of its own size. More chunks go through a loop."""
WHOLE_ROW = "whole_row"
"""The scope of that loop's call, which is given all the keys of a row and uses those before its chunk."""
NARROW_VALUES = (192, 128)
"""The widths of keys and values for which cuDNN has kernels of their own. JAX can use them only on unpacked rows."""
_SMALLEST_CHUNK = 128


def obstacle(model: ModelConfig, generation: int, documents: bool) -> str | None:
    """Why cuDNN cannot compute such attention on a GPU of this major compute capability, or None if it can."""
    head_dim, documents = model.head_dim, documents or model.attention_sinks  # Sinks always take the packed call.
    if generation < 8:
        return "it needs an A100 or later"
    if documents and generation < 9:
        return "it needs an H100 or later to keep documents apart, or for sinks"
    if model.compute_dtype == "float32":
        return "it needs model.compute_dtype to be bfloat16 or float16"
    if model.value_dim > head_dim:
        return "it needs model.latent.value_dim to be at most model.head_dim"
    widest = 256 if generation == 9 else 128
    if generation > 9 and (head_dim == 256 or (head_dim, model.value_dim) == NARROW_VALUES):
        return "on this GPU it keeps documents apart only up to a model.head_dim of 128" if documents else None
    if head_dim % 8 or head_dim > widest:
        return f"on this GPU it needs model.head_dim to be a multiple of 8, up to {widest}"
    return None


def row_slots(model: ModelConfig, documents: bool) -> int:
    return model.max_documents if documents else FEWEST_SLOTS if model.attention_sinks else 1


class Call(NamedTuple):
    """The shapes of one call of cuDNN."""

    rows: int
    slots: int
    """The most documents in a packed row, or 1 if rows are not packed."""
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def score_bytes(self) -> int:
        """The size of a full matrix of 16-bit scores for every slot and head."""
        return 2 * self.rows * self.slots * self.heads * _whole_tiles(self.queries) * _whole_tiles(self.keys)

    def flops(self, seen: float, backward: bool) -> float:
        """The FLOPs if a query sees `seen` keys on average. The backward pass computes the scores again."""
        return (10 if backward else 4) * self.rows * self.heads * self.queries * seen * self.head_dim

    def workspace(self, generation: int, deterministic: bool) -> int:
        """The backward pass's scratch memory, in bytes. It may be a little too high, and is never too low.

        Before Blackwell, the deterministic backward pass writes out the gradient of every score.
        """
        is_padded = self.slots > 1 and self.head_dim % 16  # Then each slot has sums of its own.
        sums = 4 * self.head_dim * (2 * self.slots if is_padded else 1)
        shared_keys = 8 * self.head_dim * (self.kv_heads < self.heads)
        vectors = self.rows * self.heads * (self.queries * (4 * self.slots + sums) + self.keys * shared_keys)
        return 2**16 + vectors + self.score_bytes * (deterministic and generation < 10)

    def chunk(self, generation: int, deterministic: bool, window: int | None) -> int | None:
        """How many queries a backward call may take, so that its workspace stays small. None means all of them."""
        if not deterministic or generation != 9 or self.score_bytes <= WORKSPACE_LIMIT:
            return None
        chunk = self.queries
        while chunk > _SMALLEST_CHUNK:
            chunk = _whole_tiles(-(-chunk // 2))
            within, earlier = self.chunked(chunk, None)
            # A window's own length cannot be cut, so it does not count here.
            if max(within.score_bytes, 0 if window else earlier.score_bytes) <= WORKSPACE_LIMIT:
                break
        return chunk

    def chunked(self, chunk: int, window: int | None) -> tuple["Call", "Call"]:
        """A chunk's two calls: for the keys within it, and for those before it."""
        within = self._replace(slots=max(self.slots, FEWEST_SLOTS), queries=chunk, keys=chunk)
        queries, keys = (window + chunk, window + chunk) if window else (chunk, -(-self.keys // chunk) * chunk)
        return within, self._replace(slots=FEWEST_SLOTS, queries=queries, keys=keys)

    def largest_workspace(self, generation: int, deterministic: bool, window: int | None) -> int:
        """The largest workspace among the calls that this call's backward pass is cut into."""
        chunk = self.chunk(generation, deterministic, window)
        calls = self.chunked(chunk, window) if chunk else (self,)
        return max(call.workspace(generation, deterministic) for call in calls)


def _whole_tiles(length: int) -> int:
    return -(-length // 128) * 128
