"""Imports a Hugging Face model as a weights-only checkpoint, with one tensor in memory at a time."""

import logging
import re
from collections.abc import Mapping, Sequence
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from longstride.data.base import durable
from longstride.data.base.errors import InputError
from longstride.data.base.redaction import redact
from longstride.data.corpus.tokenizer import TOKENIZER_FILE
from longstride.tools.hf.architecture import from_settings, text_settings
from longstride.tools.hf.chat_settings import kept_settings
from longstride.tools.hf.destination import check_destination
from longstride.tools.hf.families import FAMILIES
from longstride.tools.hf.family import Family
from longstride.tools.hf.quantized import Place
from longstride.tools.hf.safetensors_files import DTYPES, check_count
from longstride.tools.hf.source import CONFIG_FILE, ModelFiles, Weights
from longstride.tools.hf.tensors import EMBEDDING, HEAD, Tensor, mtp_groups, tensor_groups
from longstride.tools.hf.token_ids import stated_tokens
from longstride.tools.hf.tokenizer_files import model_tokenizer, tokenizer_files
from longstride.trainer.checkpoint.piecewise import Pieces, write_in_pieces
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.config.parts import MtpConfig
from longstride.trainer.costs.size import parameter_count
from longstride.trainer.evaluation.stored_tokenizer import tokenizer_item
from longstride.trainer.model.slots import stored_shapes, stored_weights

log = logging.getLogger(__name__)

CONTINUE_FILE = "continue.yaml"
_CONTINUE_HEADER = (
    "# Continues training these weights. Extend this file, and add sources prepared with this folder's tokenizer.\n"
)
_DERIVED = ".rotary_emb.inv_freq"  # Early Llama files store these frequencies, which follow from the config.
_OWN_TO_MTP = re.compile(r"model\.layers\.(\d+)\.(enorm|hnorm|eh_proj|shared_head)\.")
_SHARED_WITH_MTP = (".embed_tokens.weight", ".shared_head.head.weight")  # Copies of the embedding and the head.
_MOST_PROBLEMS = 4
"""An error lists at most this many problems of each kind."""


def import_model(name: str, out: Path, *, revision: str | None = None) -> dict[str, Any]:
    """Writes the checkpoint, the tokenizer, and a config that starts a run from the checkpoint."""
    check_destination(out, 0)
    files = ModelFiles(name, revision)
    if (stated := files.read_json(CONFIG_FILE)) is None:
        if files.find("adapter_config.json"):
            raise InputError(f"{name} holds only an adapter. Merge it into its model, with PEFT's merge_and_unload.")
        raise InputError(f"{name} has no {CONFIG_FILE}, so it is not a model in Hugging Face's format.")
    settings = text_settings(stated)
    model, max_length = from_settings(settings, f"{name}/{CONFIG_FILE}")
    check_count(3 * model.layers * model.experts.count if model.experts else 0, f"By its {CONFIG_FILE}, {name}")
    check_destination(out, 4 * parameter_count(model))
    if "text_config" in settings:
        log.info(f"{name} is multimodal. Only its text model is imported.")
    if dropout := settings.get("attention_dropout"):
        log.warning(f"{name} sets attention_dropout to {dropout}. Longstride has none, and will train without it.")

    tokenizer = model_tokenizer(files, model.vocab_size, settings)
    family = FAMILIES[settings["model_type"]]
    weights = Weights(files, family, settings)
    if model.tie_embeddings and HEAD in weights.places and EMBEDDING not in weights.places:
        weights.places[EMBEDDING] = weights.places.pop(HEAD)  # safetensors keeps either name of a shared tensor.
    biases = (place for name, place in weights.places.items() if name.endswith(".o_proj.bias") and place.shape)
    if "output_bias" in family.makes_up_for and not any(place.exact_dtype and place.read().any() for place in biases):
        model = model.model_copy(update={"output_bias": False})  # An export wrote those zeros.
    model = _with_mtp(name, model, family, weights)
    tensors = [tensor for group in tensor_groups(model, settings["model_type"], weights.places) for tensor in group]
    if problems := _problems(tensors, weights.places):
        raise InputError("\n  ".join([f"{name} cannot be imported:", *problems]))
    dtypes = {weights.places[tensor.name].exact_dtype for tensor in tensors if not tensor.is_state}
    origin: dict[str, Any] = {
        "name": redact(name),
        "dtype": dtypes.pop() if len(dtypes) == 1 else "float32",
        "max_length": max_length,
    }
    origin |= stated_tokens(files, settings, tokenizer)
    texts = tokenizer_files(tokenizer, max_length, kept_settings(origin, tokenizer)) if tokenizer else {}
    if tokenizer:
        tokenizer.file_content, origin["adds_bos"] = texts[TOKENIZER_FILE], tokenizer.wants_bos
    architecture = model.architecture()
    if model.experts and family.has_balancing_bias:  # Training keeps updating the bias, with no balancing loss.
        architecture["experts"]["balance"] = "bias"
    items = {"config": {"model": architecture}, "origin": origin, "tokenizer": tokenizer and tokenizer_item(tokenizer)}
    out = Path(write_in_pieces(out, stored_shapes(model), _pieces(model, tensors, weights), items).location)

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


def _with_mtp(name: str, model: ModelConfig, family: Family, weights: Weights) -> ModelConfig:
    """Adds to the model the MTP modules that the files hold. A config.json may name modules that they lack.

    Modules that do not match Longstride's are dropped from `weights` with a warning. The logits do not depend on them.
    """
    numbers = range(model.layers, model.layers + (8 if family.mtp and "{}" in family.mtp.layer else 0))
    found = {own[1] for own in map(_OWN_TO_MTP.match, weights.places) if own}
    layers = [f"model.layers.{number}." for number in takewhile(lambda number: str(number) in found, numbers)]
    places = {key: weights.places.pop(key) for key in list(weights.places) if key.startswith(("mtp.", *layers))}
    if not places:
        return model
    whole = model.model_copy(update={"mtp": MtpConfig(depth=len(layers) or 1)})
    problems = ["this family has no place for them"]
    places = {key: place for key, place in places.items() if not key.endswith(_SHARED_WITH_MTP)}
    if family.has_room_for_mtp(whole) and not (problems := _problems([*chain(*mtp_groups(whole, family))], places)):
        weights.places |= places
        return whole
    log.warning(f"The weights for multi-token prediction in {name} are left out: {problems[0]}.")
    return model


def _problems(tensors: Sequence[Tensor], found: Mapping[str, Place]) -> list[str]:
    places, missing, unfit = dict(found), [], []
    for tensor in tensors:
        if (place := places.pop(tensor.name, None)) is None:
            missing.append(f"{tensor.name} is missing")
        elif not place.exact_dtype:
            known = f"{', '.join(DTYPES)}, and fp8 or mxfp4 with their scales and a quantization_config,"
            unfit.append(f"{place.name} is of type {place.stored.dtype}, and only {known} can be imported")
        elif place.shape != tensor.shape:
            which = f"{tensor.name}, a part of the fused {place.name}," if place.part else place.name
            unfit.append(f"{which} has the shape {place.shape}, but {CONFIG_FILE} calls for {tensor.shape}")
    if (head := places.pop(HEAD, None)) and not (missing or unfit) and not _is_copy(head, tensors[0], found[EMBEDDING]):
        unfit.append(f"{HEAD} differs from {EMBEDDING}, though tie_word_embeddings is true")
    extra = dict.fromkeys(place.name for place in places.values() if not place.name.endswith(_DERIVED))
    lines = []
    for problems in (missing, unfit, [f"{each} has no place in Longstride's model" for each in extra]):
        more = len(problems) - _MOST_PROBLEMS
        lines += [*problems[:_MOST_PROBLEMS], *[f"and {more:,} more like these"] * (more > 0)]
    return lines


def _is_copy(head: Place, table: Tensor, embedding: Place) -> bool:
    """Some models with tied embeddings store the same matrix under both names."""
    same = (np.array_equal(head.read(rows), embedding.read(rows)) for rows in table.blocks())
    return bool(head.exact_dtype) and head.shape == table.shape and all(same)


def _pieces(model: ModelConfig, tensors: Sequence[Tensor], weights: Weights) -> Pieces:
    """Yields the pieces of the checkpoint's arrays. State that transformers lacks starts as in a new model."""
    for tensor in tensors:
        for rows in tensor.blocks() if tensor.arrays else ():
            values = weights.places[tensor.name].read(rows)
            if not np.isfinite(values).all():
                raise InputError(f"{tensor.name} holds values that are not finite, so it cannot be trained.")
            yield from tensor.split(values, rows)
    given = {array for tensor in tensors for array in tensor.arrays}
    for path, weight in stored_weights(model).items():
        if (name := f"params/{path}") not in given:
            yield name, tuple(slice(0, size) for size in weight.shape), np.full(weight.shape, weight.mean, np.float32)
