"""From a model in Hugging Face's format to a checkpoint that holds only weights."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
import yaml

from longstride.data.base import durable
from longstride.data.base.errors import InputError
from longstride.data.base.redaction import redact
from longstride.data.base.units import format_bytes
from longstride.data.corpus.tokenizer import TOKENIZER_FILE
from longstride.tools.hf.architecture import from_settings
from longstride.tools.hf.destination import check_destination
from longstride.tools.hf.families import FAMILIES
from longstride.tools.hf.source import CONFIG_FILE, DTYPES, ModelFiles, Weights
from longstride.tools.hf.tensors import EMBEDDING, HEAD, ZEROS, Tensor, tensor_groups
from longstride.tools.hf.token_ids import stated_tokens
from longstride.tools.hf.tokenizer_files import model_tokenizer, tokenizer_files
from longstride.trainer.checkpoint.save import write_checkpoint
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.costs.size import parameter_count
from longstride.trainer.evaluation.stored_tokenizer import tokenizer_item
from longstride.trainer.model.slots import stored_weights

log = logging.getLogger(__name__)

CONTINUE_FILE = "continue.yaml"
_CONTINUE_HEADER = (
    "# Goes on training these weights. Extend it, and give it sources written with the tokenizer beside it.\n"
)
_DERIVED = ".rotary_emb.inv_freq"  # Early Llama files store these frequencies, which follow from the config.
_MOST_PROBLEMS = 4
"""Of each kind."""


def import_model(name: str, out: Path, *, revision: str | None = None) -> dict[str, Any]:
    """Beside the checkpoint go the tokenizer, and a config that starts a run from it."""
    check_destination(out, 0)
    files = ModelFiles(name, revision)
    if (settings := files.read_json(CONFIG_FILE)) is None:
        if files.find("adapter_config.json"):
            raise InputError(f"{name} holds only an adapter. Merge it into its model, with PEFT's merge_and_unload.")
        raise InputError(f"{name} has no {CONFIG_FILE}, so it is not a model in Hugging Face's format.")
    model, max_length = from_settings(settings, f"{name}/{CONFIG_FILE}")
    size = 4 * parameter_count(model)
    check_destination(out, size)
    if size > (memory := psutil.virtual_memory().total):
        raise InputError(
            f"Importing {name} takes {format_bytes(size)} of memory, and there are {format_bytes(memory)}."
        )
    if dropout := settings.get("attention_dropout"):
        log.warning(f"{name} sets attention_dropout to {dropout}. Longstride has none, and will train without it.")

    tokenizer = model_tokenizer(files, model.vocab_size, settings)
    weights = Weights(files, FAMILIES[settings["model_type"]].tensor_name)
    if model.tie_embeddings and HEAD in weights.places and EMBEDDING not in weights.places:
        weights.places[EMBEDDING] = weights.places.pop(HEAD)  # safetensors keeps either name of a shared tensor.
    tensors = [tensor for group in tensor_groups(model, settings["model_type"]) for tensor in group]
    _check_tensors(name, tensors, weights)
    dtypes = {DTYPES[weights.places[tensor.name].dtype] for tensor in tensors}
    origin: dict[str, Any] = {
        "name": redact(name),
        "dtype": dtypes.pop() if len(dtypes) == 1 else "float32",
        "max_length": max_length,
    }
    origin |= stated_tokens(files, settings, tokenizer)
    texts = tokenizer_files(tokenizer, max_length) if tokenizer else {}
    if tokenizer:
        tokenizer.file_content, origin["adds_bos"] = texts[TOKENIZER_FILE], tokenizer.wants_bos
    architecture = model.architecture()
    items = {"config": {"model": architecture}, "origin": origin, "tokenizer": tokenizer and tokenizer_item(tokenizer)}
    out = Path(write_checkpoint(out, _stacked(model, tensors, weights), items).location)

    config = {"run": {"dir": f"runs/{out.name}-continued"}, "model": architecture | {"init_from": str(out)}}
    texts[CONTINUE_FILE] = (_CONTINUE_HEADER + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)).encode()
    for file, content in texts.items():
        durable.write_bytes(out / file, content)
    return {
        "path": str(out),
        "config": str(out / CONTINUE_FILE),
        "tokenizer": tokenizer and str(out / TOKENIZER_FILE),
        "parameters": parameter_count(model),
        "model": architecture,
    }


def _check_tensors(name: str, tensors: Sequence[Tensor], weights: Weights) -> None:
    places, missing, unfit = dict(weights.places), [], []
    for tensor in tensors:
        if (place := places.pop(tensor.name, None)) is None:
            missing.append(f"{tensor.name} is missing")
        elif place.dtype not in DTYPES:
            unfit.append(f"{place.name} is of type {place.dtype}, and only {', '.join(DTYPES)} can be imported")
        elif place.shape != tensor.shape:
            which = f"{tensor.name}, a part of the fused {place.name}," if place.part else place.name
            unfit.append(f"{which} has the shape {place.shape}, but {CONFIG_FILE} calls for {tensor.shape}")
        elif tensor.array == ZEROS and weights.read(tensor.name).any():
            unfit.append(f"{place.name} is not zero (attention_bias), but in Longstride only q, k and v have a bias")
    if places.pop(HEAD, None) and not (missing or unfit) and not _head_is_a_copy(weights):
        unfit.append(f"{HEAD} differs from {EMBEDDING}, though tie_word_embeddings is true")
    extra = dict.fromkeys(place.name for place in places.values() if not place.name.endswith(_DERIVED))
    lines = []
    for problems in (missing, unfit, [f"{each} has no place in Longstride's model" for each in extra]):
        more = len(problems) - _MOST_PROBLEMS
        lines += [*problems[:_MOST_PROBLEMS], *[f"and {more:,} more like these"] * (more > 0)]
    if lines:
        raise InputError("\n  ".join([f"{name} cannot be imported:", *lines]))


def _head_is_a_copy(weights: Weights) -> bool:
    """Some tied models store their one table twice."""
    return weights.places[HEAD].dtype in DTYPES and np.array_equal(weights.read(HEAD), weights.read(EMBEDDING))


def _stacked(model: ModelConfig, tensors: Sequence[Tensor], weights: Weights) -> dict[str, jax.Array]:
    """The float32 master weights, by their stored names."""
    arrays = {}
    for path, weight in sorted(stored_weights(model).items()):
        name, array = f"params/{path}", np.full(weight.shape, weight.mean, np.float32)
        for tensor in (tensor for tensor in tensors if tensor.array == name):
            view = tensor.view(array[tensor.piece])
            view[...] = weights.read(tensor.name)
            if not np.isfinite(view).all():
                raise InputError(f"{tensor.name} holds values that are not finite, so it cannot be trained.")
        arrays[name] = jax.device_put(array, jax.local_devices(backend="cpu")[0]).block_until_ready()
    return arrays
