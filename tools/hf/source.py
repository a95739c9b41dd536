"""Reads a Hugging Face model from a folder or from the hub. Nothing in it is ever run or unpickled."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from longstride.data.base.errors import InputError, MissingPathError, import_extra
from longstride.tools.hf.family import Family, Settings
from longstride.tools.hf.quantized import Place, with_scales
from longstride.tools.hf.safetensors_files import check_count, read_headers

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MAX_JSON_BYTES = 16 << 20
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
"""What torch.compile, FSDP and activation checkpointing put into the names of the modules that they wrap."""
_LAST_NORM = re.compile(r"((?:(?!layers\.|mtp\.)\w+\.)*?)(model\.)?norm\.weight")
_VISION = re.compile(r"(?<![^.])(vision_tower|multi_modal_projector|visual)\.")
_FUSED = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(?:\.weight)?")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class ModelFiles:
    """Finds a model's files. Each is downloaded only when it is needed, so a config is refused before any weights."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision, self.folder = name, revision, Path(name).expanduser()
        self.is_local = self.folder.is_dir()
        if self.is_local and revision:
            raise InputError(f"--revision is for a model on the hub, but {name} is a folder.")
        if self.folder.is_file():
            raise InputError(f"{name} is a file. Name the folder that holds {CONFIG_FILE} and the weights.")
        if not self.is_local and not _HUB_NAME.fullmatch(name):
            raise MissingPathError(f"{name}: there is no such folder, and it is not a name like owner/model.")

    def find(self, file: str) -> Path | None:
        if self.is_local:
            return self.folder / file if (self.folder / file).is_file() else None
        hub = import_extra("huggingface_hub", "hf")
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=self.revision))
        except Exception as error:  # The hub's errors share no base class with its HTTP client's.
            unreachable = isinstance(error, hub.errors.LocalEntryNotFoundError)
            if isinstance(error, hub.errors.EntryNotFoundError) and not unreachable:
                return None
            if unreachable and file != CONFIG_FILE and hub.constants.HF_HUB_OFFLINE:
                return None  # Offline, the hub's cache is all that there is.
            response = getattr(error.__cause__, "response", None)
            if file != CONFIG_FILE and getattr(response, "status_code", None) == 404:
                return None  # A mirror's 404 lacks the header by which the client knows a missing file.
            reason = " ".join(str(error).split())[:400]
            raise InputError(
                f"{self.name} is not a folder, and the Hugging Face hub did not give {file}: {reason}"
            ) from error

    def read_json(self, file: str) -> dict[str, Any] | None:
        if (path := self.find(file)) is None:
            return None
        if path.stat().st_size > MAX_JSON_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB.")
        try:
            values = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"{path} cannot be read as JSON: {error}") from error
        if not isinstance(values, dict):
            raise InputError(f"{path} should hold a JSON object.")
        return values


class Weights:
    """The tensors of all of a model's safetensors files, under the names that transformers usually saves."""

    def __init__(self, files: ModelFiles, family: Family, settings: Settings) -> None:
        stored = read_headers(_weight_files(files))
        if "text_config" in settings:
            stored = [each for each in stored if not _VISION.search(each.name)]
        found = list(with_scales(stored, settings.get("quantization_config") or {}))
        self.places: dict[str, Place] = {}
        for plain, whole in zip(_unwrapped([place.name for place in found]), found, strict=True):
            for name, place in [(plain, whole)] if family.keeps_experts_fused else _experts_apart(plain, whole):
                if (other := self.places.setdefault(family.tensor_name(name), place)) is not place:
                    raise InputError(
                        f"{name} is in both {other.stored.path}, as {other.name}, and {place.stored.path}."
                    )
                check_count(len(self.places), files.name)
        for joined, ends in family.concatenates.items():
            for start in [name.removesuffix(ends[0]) for name in self.places if name.endswith(ends[0])]:
                self._concatenate(start + joined, [start + end for end in ends])

    def _concatenate(self, whole: str, names: Sequence[str]) -> None:
        """Tensors whose shapes or dtypes do not fit together are left as they are, and the importer refuses them."""
        parts = [place for name in names if (place := self.places.get(name)) and place.shape]
        is_alike = len({(part.shape[1:], part.exact_dtype) for part in parts}) == 1
        if is_alike and len(parts) == len(names) and whole not in self.places:
            first, *rest = map(self.places.pop, names)
            shape = (sum(part.shape[0] for part in parts), *first.shape[1:])
            self.places[whole] = first._replace(name=whole, shape=shape, rest=tuple(rest))


def _unwrapped(names: Sequence[str]) -> list[str]:
    """Removes the prefixes of wrappers such as DDP, and adds `model.` to the names of a bare decoder."""
    names = [_WRAPPERS.sub("", name) for name in names]
    if len(found := list(filter(None, map(_LAST_NORM.fullmatch, names)))) != 1:
        return names
    outer, inner = found[0].groups()
    names = [name.removeprefix(outer) for name in names]
    return names if inner else [name if name.startswith(("lm_head.", "mtp.")) else f"model.{name}" for name in names]


def _experts_apart(name: str, place: Place) -> Iterator[tuple[str, Place]]:
    """Splits the two tensors in which transformers 5 fuses a layer's experts. The gate comes before `up`."""
    if not (fused := _FUSED.fullmatch(name)) or len(place.shape) != 3:
        yield name, place
        return
    experts, rows, columns = place.shape
    cuts = {"down": (0, rows)} if fused[2] == "down" else {"gate": (0, rows // 2), "up": (rows // 2, rows)}
    for expert in range(experts):
        for matrix, (start, end) in cuts.items():
            part = place._replace(shape=(end - start, columns), part=(expert, slice(start, end)))
            yield f"{fused[1]}.{expert}.{matrix}_proj.weight", part


def _weight_files(files: ModelFiles) -> list[Path]:
    if single := files.find(WEIGHTS_FILE):
        return [single]
    if (index := files.read_json(INDEX_FILE)) is None:
        problem = f"{files.name} has neither {WEIGHTS_FILE} nor {INDEX_FILE}."
        if files.is_local and (other := min(files.folder.glob("*.safetensors"), default=None)):
            raise InputError(f"{problem} It has {other.name}: copy its index too, or rename it if it is the only file.")
        raise InputError(
            f"{problem} Pickled weights (pytorch_model.bin) are not read, since loading them can run code: save the "
            "model again with transformers' save_pretrained."
        )
    places = index.get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) and "/" not in name for name in places.values()):
        raise InputError(f"{files.name}: the weight_map of {INDEX_FILE} should name a file beside it for each tensor.")
    check_count(len(places), files.name)
    paths = []
    for name in sorted(set(places.values())):
        if (path := files.find(name)) is None:
            raise InputError(f"{files.name} has no {name}, though {INDEX_FILE} lists it. Is the copy complete?")
        paths.append(path)
    return paths
