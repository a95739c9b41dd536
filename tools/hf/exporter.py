"""Exports a checkpoint as a folder that transformers loads, with one tensor in memory at a time."""

import contextlib
import json
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from longstride.data.base import durable
from longstride.data.base.errors import FaultError, InputError, LongstrideError
from longstride.tools.hf.architecture import NO_BALANCING_BIAS, to_settings, yarn_length
from longstride.tools.hf.destination import check_destination
from longstride.tools.hf.families import FAMILIES
from longstride.tools.hf.folding import Fold, folds
from longstride.tools.hf.safetensors_files import DTYPES, write_file
from longstride.tools.hf.source import CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE
from longstride.tools.hf.tensors import Tensor, tensor_groups
from longstride.tools.hf.token_ids import GENERATION_FILE, exported_tokens
from longstride.tools.hf.tokenizer_files import choose_tokenizer, splits_like_qwen, tokenizer_files
from longstride.trainer.checkpoint.format.context import CONTEXT_ITEM, context_length
from longstride.trainer.checkpoint.format.fingerprint import Lanes, add, to_hex
from longstride.trainer.checkpoint.format.pieces import PieceReader, check_fingerprint, piece_fingerprint
from longstride.trainer.checkpoint.format.stored import StoredStep
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.config.foreign import Place
from longstride.trainer.config.loader import validate
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.costs.size import parameter_count
from longstride.trainer.model.slots import stored_weights

log = logging.getLogger(__name__)

FILE_BYTES = 5 * 10**9
"""A file holds as many whole layers as fit in this, and at least one."""


def export_model(
    stored: StoredStep,
    out: Path,
    *,
    dtype: str | None = None,
    tokenizer: str | None = None,
    max_length: int | None = None,
    bos: bool | None = None,
) -> dict[str, Any]:
    """Writes the export. By default nothing is rounded: tensors are float32, or in an imported model's own dtype."""
    model = validate(ModelConfig, stored.item("config")["model"], stored.location)
    if max_length and (needed := yarn_length(model)) not in (None, max_length):
        raise InputError(
            f"--max-length: with YaRN the context must be model.rope_scaling's factor times its original_length, "
            f"{needed:,}. Some versions of transformers would otherwise compute another model. Leave the flag out."
        )
    came_in = stored.optional_item("origin").get("dtype")
    dtype = dtype or (came_in if came_in in DTYPES.values() else "float32")
    max_length = max_length or max(_max_length(stored, model), yarn_length(model) or 0)
    width = jnp.dtype(dtype).itemsize
    check_destination(out, parameter_count(model) * width)
    chosen = choose_tokenizer(stored, tokenizer, model.vocab_size, bos)
    settings = to_settings(model, max_length=max_length, dtype=dtype, qwen_tokenizer=splits_like_qwen(chosen))
    family = FAMILIES[settings["model_type"]]
    if model.mtp and not family.has_room_for_mtp(model):
        log.info(f"{settings['model_type']} has no place for these modules of model.mtp. The export leaves them out.")
        model = model.model_copy(update={"mtp": None})
    if family.mtp:
        settings[family.mtp.depth_key] = model.mtp_depth
    parameters = parameter_count(model)
    files = plan_files(tensor_groups(model, settings["model_type"]), width)
    reader = _CheckedReader(stored, folds(model, dtype))
    if not family.has_balancing_bias:
        biases = [path for path, weight in stored_weights(model).items() if weight.hf_name and not weight.trained]
        if any(reader.pieces.read(f"params/{path}").any() for path in biases):
            raise InputError(NO_BALANCING_BIAS)
    ids, generation, kept = exported_tokens(stored, chosen)
    texts = tokenizer_files(chosen, max_length, kept) if chosen else {}
    texts |= _descriptions(settings | ids, generation, files, width)

    with _all_or_nothing(out, [*files, *texts]):
        for name, tensors in files.items():
            log.info(f"Writing {name}")
            typed = [(t, "float32") for t in tensors if t.is_state] + [(t, dtype) for t in tensors if not t.is_state]
            blocks = (block for tensor, its_dtype in typed for block in reader.blocks(tensor, its_dtype))
            write_file(out / name, {tensor.name: (its_dtype, tensor.shape) for tensor, its_dtype in typed}, blocks)
            durable.sync(out / name)
        reader.verify()
        for name, content in texts.items():
            durable.write_bytes(out / name, content)
    return {
        "path": str(out.absolute()),
        "step": stored.step,
        "parameters": parameters,
        "dtype": dtype,
        "bytes": parameters * width,
        "tokenizer": chosen and chosen.name,
        "files": [*files, *texts],
    }


def plan_files(groups: Sequence[Sequence[Tensor]], width: int) -> dict[str, list[Tensor]]:
    files: list[list[Tensor]] = []
    for group in groups:
        if not files or width * sum(math.prod(tensor.shape) for tensor in (*files[-1], *group)) > FILE_BYTES:
            files.append([])
        files[-1] += group
    if len(files) == 1:
        return {WEIGHTS_FILE: files[0]}
    return {f"model-{number:05}-of-{len(files):05}.safetensors": file for number, file in enumerate(files, 1)}


class _CheckedReader:
    """Fingerprints each piece as it is read, so that the values that are verified are those that were exported."""

    def __init__(self, stored: StoredStep, folded: dict[str, Fold]) -> None:
        self.pieces, self._folded = PieceReader(stored), folded
        self._lanes: dict[str, Lanes] = {}

    def blocks(self, tensor: Tensor, dtype: str) -> Iterator[np.ndarray]:
        for rows in tensor.blocks():
            pieces = [self._read(array, tensor.region(array, rows)) for array in tensor.arrays]
            with np.errstate(over="ignore"):
                values = tensor.join(pieces, rows).astype(jnp.dtype(dtype), order="C")
            if dtype == "float16" and np.isinf(values).any():
                raise InputError(f"{tensor.name} has values too large for float16. Export it as bfloat16 or float32.")
            yield values

    def _read(self, array: str, index: tuple[slice, ...]) -> np.ndarray:
        piece = self.pieces.read(array, index)
        self._lanes[array] = add([self._lanes.get(array, (0, 0)), piece_fingerprint(piece, index)])
        return self._folded[array].apply(piece) if array in self._folded else piece

    def verify(self) -> None:
        for name, lanes in self._lanes.items():
            check_fingerprint(self.pieces.stored, name, to_hex(lanes))


def _max_length(stored: StoredStep, model: ModelConfig) -> int:
    """The longest context that the weights were ever trained on. Later training on short rows does not lower it."""
    lengths = [context_length(stored)]
    if model.init_from and CONTEXT_ITEM not in stored.item_hashes:
        try:
            Place(model.init_from).require(stored.location, "give --max-length")
            lengths.append(context_length(locate(model.init_from)))
        except LongstrideError:
            log.warning(f"The run began from {model.init_from}, which is not at hand. Give its context: --max-length")
    return max(lengths)


def _descriptions(
    settings: dict[str, Any], generation: dict[str, Any], files: dict[str, list[Tensor]], width: int
) -> dict[str, bytes]:
    """Returns the JSON files. config.json comes last, so that an export that was killed does not load."""
    places = {tensor.name: name for name, tensors in files.items() for tensor in tensors}
    size = sum((4 if t.is_state else width) * math.prod(t.shape) for tensors in files.values() for t in tensors)
    index = {INDEX_FILE: {"metadata": {"total_size": size}, "weight_map": places}} if len(files) > 1 else {}
    described = {**index, GENERATION_FILE: generation, CONFIG_FILE: settings}
    return {name: json.dumps(values, indent=2).encode() for name, values in described.items()}


@contextlib.contextmanager
def _all_or_nothing(out: Path, names: Sequence[str]) -> Iterator[None]:
    was_there = out.exists()
    try:
        out.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException as error:
        with contextlib.suppress(OSError):
            for name in names:
                (out / name).unlink(missing_ok=True)
            if not was_there:
                out.rmdir()
        if isinstance(error, OSError):
            raise FaultError(f"{out} cannot be written: {error}") from error
        raise
