"""Opens and checks the corpus, the schedule and the mesh, before a job touches the run folder."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from jax.sharding import Mesh
from pydantic import TypeAdapter

from longstride.data.base import extensions
from longstride.data.base.errors import FaultError, InputError, MissingPathError
from longstride.data.base.paths import split_location
from longstride.data.base.storage import Folder
from longstride.data.corpus.catalog import Catalog, open_catalog
from longstride.data.corpus.tokenizer import BYTES
from longstride.data.sampling.identity import Exclusions
from longstride.trainer.config import Config
from longstride.trainer.config.changes import code_changes
from longstride.trainer.config.extensions import CALLBACKS
from longstride.trainer.config.foreign import data_places
from longstride.trainer.distributed.compilation_cache import enable_compilation_cache
from longstride.trainer.distributed.kept_catalog import kept_catalog
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.evaluation.evaluator import Evaluator
from longstride.trainer.metrics.trackers import check_installed
from longstride.trainer.parallel.mesh import build_mesh, check_fit
from longstride.trainer.run.folder import last_config, refuse_foreign
from longstride.trainer.run.recipe import exclusions_of_run, new_recipe
from longstride.trainer.run.schedule import TrainingSchedule
from longstride.trainer.run.self_check import check_gpu_paths

log = logging.getLogger(__name__)
_EXCLUDED = TypeAdapter(dict[str, Exclusions])


@dataclass(frozen=True)
class JobSetup:
    config: Config
    peers: Peers
    catalog: Catalog
    schedule: TrainingSchedule
    """The schedule from the config alone. A resumed run adds its history to this."""
    mesh: Mesh
    evaluator: Evaluator | None
    tokenizer: dict[str, Any] | None
    """The tokenizer to store in checkpoints, so that `export` does not need the corpus. Only rank 0 has it."""
    code: dict[str, str]
    """A hash of each registered extension that the run uses, from `code_in_use`."""


def prepare(config: Config, peers: Peers) -> JobSetup:
    """Opens the corpus and builds the mesh. It creates no run folder, so bad input leaves no trace."""
    check_installed(config.log)
    for name, options in config.extensions.callbacks.items():  # Otherwise only rank 0 would notice, much later.
        CALLBACKS.find(name, options, "extensions.callbacks")
    peers = peers.channel(folder=Path(config.run.dir))
    peers.from_leader("look at the run folder", lambda: refuse_foreign(Path(config.run.dir)))
    with _known_paths(config):
        opened = peers.from_leader(
            "open the corpus",
            lambda: kept_catalog("training", lambda: open_catalog(config.data, config.model.vocab_size)),
        )
    catalog = Catalog.from_json(opened)
    excluded = peers.from_leader(
        "look up exclusions", lambda: _EXCLUDED.dump_python(exclusions_of_run(config, catalog))
    )
    schedule = TrainingSchedule(config, new_recipe(config, catalog, _EXCLUDED.validate_python(excluded)))
    schedule.check()
    enable_compilation_cache(config, peers)
    mesh = build_mesh(config.mesh)
    check_fit(config, mesh, schedule.recipe.shapes())
    check_gpu_paths(config, mesh)
    with _known_paths(config):
        evaluator = Evaluator(config, mesh, peers, catalog) if config.eval.enabled else None
    code = peers.decide("compare the extensions' code", lambda: code_in_use(config, catalog), _same_everywhere)
    for place in data_places(config) if peers.is_leader else []:
        place.trust()
    tokenizer = _describe_tokenizer(catalog) if peers.is_leader else None
    chats = {name: source.chat for name, source in catalog.sources.items() if source.chat}
    if tokenizer and chats:  # Of several chat templates, store the one with most weight in the last phase.
        weights = schedule.recipe.phases[-1].settings.weights
        tokenizer["chat"] = asdict(chats[max(chats, key=lambda name: weights.get(name, 0))])
    return JobSetup(config, peers, catalog, schedule, mesh, evaluator, tokenizer, code)


def code_in_use(config: Config, catalog: Catalog | None = None) -> dict[str, str]:
    """A hash of the code of each registered part, optimizer, schedule and format that decides the steps."""
    formats = [("format", source.format) for source in catalog.sources.values()] if catalog else []
    used = [
        *config.model.named_parts,
        ("optimizer", config.optimizer.kind),
        ("schedule", config.optimizer.schedule),
        *formats,
    ]
    found = ((name, extensions.source_hash_of(*name)) for name in used)
    return {" ".join(name): source_hash for name, source_hash in found if source_hash}


def _same_everywhere(ranks: list[dict[str, str]]) -> dict[str, str]:
    for rank, code in enumerate(ranks):
        if changes := code_changes(ranks[0], code):
            raise InputError(f"Ranks 0 and {rank} differ in {changes[0].key}. Give every host the same files.")
    return ranks[0]


@contextlib.contextmanager
def _known_paths(config: Config) -> Iterator[None]:
    """A source that is missing or empty is bad input in a new run, and a fault in a run that has read it."""

    def paths(of: Config) -> set[str]:
        return {each.path for group in (of.data.sources, of.eval.sets, of.eval.tasks) for each in group.values()}

    try:
        yield
    except MissingPathError as error:
        earlier = last_config(Path(config.run.dir))
        if earlier is not None and paths(config) <= paths(earlier):
            raise FaultError(f"{error}\nThis run has read it before. Is a mount missing?") from error
        raise


def _describe_tokenizer(catalog: Catalog) -> dict[str, Any] | None:
    """The tokenizer's record, with the text of its tokenizer.json as `file`. It needs no tokenizer library."""
    for source in catalog.sources.values():
        if (record := source.tokenizer) and record == catalog.tokenizer:
            if record.location in (None, BYTES):
                return asdict(record) | {"file": None}
            if not record.location.endswith(".json"):
                return asdict(record) | {"file": (record.load().file_content or b"").decode("utf-8-sig")}
            parent, name = split_location(record.location)
            try:
                content = Folder(parent, source.storage_options).read(name)
                return asdict(record) | {"file": content.decode("utf-8-sig")}
            except (OSError, UnicodeDecodeError) as error:
                log.warning("Checkpoints will not hold the tokenizer, as %s cannot be read: %s", record.location, error)
                return asdict(record) | {"file": None}
    return None
