"""The doctor's storage checks. They time the run's own loader and checkpointer against the targets of its plan."""

import contextlib
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path

from jax.sharding import Mesh

from longstride.data.base.units import format_bytes, format_count
from longstride.data.corpus.catalog import Catalog, open_catalog
from longstride.data.pipeline import Loader
from longstride.data.sampling.recipe import Recipe, build_recipe
from longstride.tools.doctor.bulk_read import check_bulk_read
from longstride.tools.doctor.checklist import Checklist
from longstride.tools.doctor.checkpoints import check_restore, check_save, filled_state
from longstride.tools.doctor.cold_fill import OpenLoader, check_cold_fill, reading_meanwhile
from longstride.tools.doctor.findings import DoctorRequest, Finding, verdict
from longstride.tools.doctor.places import TEST_SAVES, check_space
from longstride.tools.doctor.scratch import scratch_folder, scratch_path
from longstride.tools.planner.inputs import Inputs
from longstride.tools.planner.measured import Figures, read_run, write_doctor_figures
from longstride.tools.planner.plan import Plan, make_plan
from longstride.tools.planner.workload import describe_workload
from longstride.trainer.config import Config
from longstride.trainer.costs.memory import estimate_memory
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.parallel.axes import layout
from longstride.trainer.parallel.fit import fit_problems
from longstride.trainer.parallel.gpu_specs import find_gpu
from longstride.trainer.parallel.mesh import build_mesh
from longstride.trainer.parallel.prefetch import local_rows


class Acceptance:
    """Runs after the checks of the hosts, whose findings it reads from the checklist."""

    def __init__(self, config: Config, request: DoctorRequest, peers: Peers, checklist: Checklist) -> None:
        self._config, self._request, self._peers, self._checklist = config, request, peers, checklist
        self._run_dir = Path(config.run.dir)
        self._scratch = scratch_path(self._run_dir, request.name)
        self._catalog: Catalog | None = None

    def run(self) -> None:
        checks = self._checklist
        checks.run("corpus", self._open_corpus, deadline="start")
        checks.run("fit", self._check_fit, deadline="start")
        checks.run("free space", self._check_space, deadline="save")
        checks.run("bulk read", self._read_in_bulk, deadline="restore", needs=["corpus"])
        checks.run("cold fill", self._fill_caches, deadline="restore", needs=["corpus", "fit"])
        checks.run("save", self._save, deadline="finish", needs=["run folder", "fit"])
        if "save_seconds" in checks.figures():
            checks.run("restore", self._restore, deadline="restore")
        else:
            checks.skip("restore", "No checkpoint was saved.")
        checks.run("figures", self._keep_figures, deadline="save", needs=["run folder"])

    @cached_property
    def _plan(self) -> Plan:
        """The plan for the devices that were found, at the run's measured speed if it has trained before."""
        earlier = self._peers.from_leader(
            "reading the run's speed", lambda: (run := read_run(self._run_dir)) and run.model_dump()
        )
        measurements = {"doctor": self._figures()} | ({"run": Figures(**earlier)} if earlier else {})
        workload = describe_workload(self._config, self._catalog.sources if self._catalog else {}, Inputs())
        return make_plan(self._config, workload, measurements, Inputs())

    @cached_property
    def _mesh(self) -> Mesh:
        return build_mesh(self._config.mesh)

    def _figures(self) -> Figures:
        return Figures.model_validate(self._checklist.figures())

    def _open_corpus(self) -> Finding:
        data, vocab_size = self._config.data, self._config.model.vocab_size
        if not data.sources:
            return Finding("corpus", "skipped", "data.sources is empty.")
        described = self._peers.from_leader("opening the corpus", lambda: open_catalog(data, vocab_size).to_json())
        self._catalog = Catalog.from_json(described)
        sources = self._catalog.sources.values()
        tokens, shards = sum(source.tokens for source in sources), sum(len(source.shards) for source in sources)
        return Finding("corpus", "ok", f"{format_count(tokens)} tokens in {shards:,} shards.")

    def _check_fit(self) -> Finding:
        """Fails on memory only if the state and gradients cannot fit, since the rest of a step is an estimate."""
        shapes, found = self._plan.workload.shapes, self._figures()
        sizes = self._config.mesh.sizes(found.devices)
        generation = gpu.generation if (gpu := find_gpu(found.device_kind)) else None
        memory = estimate_memory(self._config, sizes, shapes, found.device_memory, generation)
        failures, available = fit_problems(self._config, sizes, shapes), memory.available or 0
        if memory.state + memory.gradients > available:
            failures.append(f"The state and its gradients alone need {format_bytes(memory.state + memory.gradients)}.")
        return verdict(
            "fit",
            f"On a mesh of {layout(sizes)}, a device needs about {format_bytes(memory.total)} "
            f"of its {format_bytes(available)}.",
            failures=failures,
            warnings=[] if memory.fits else ["A step may run out of memory. See: longstride plan"],
        )

    def _check_space(self) -> Finding:
        return check_space(self._peers, self._config, self._plan, self._request.name)

    def _read_in_bulk(self) -> Finding:
        assert self._catalog is not None
        target = self._plan.reading.target_rate
        return check_bulk_read(self._peers, self._config.data, self._catalog, target, self._request.seconds)

    def _fill_caches(self) -> Finding:
        assert self._catalog is not None
        recipe, limit = self._recipe(self._catalog), self._config.cluster.targets.load
        with self._cold_loader(self._catalog) as open_loader:
            return check_cold_fill(
                self._peers, open_loader, recipe, self._catalog, self._plan, limit, self._request.seconds
            )

    def _save(self) -> Finding:
        needed = TEST_SAVES * self._plan.ours.checkpoint_bytes
        if self._checklist.figures().get("free_bytes", needed) < needed:
            return Finding("save", "failed", f"The test needs {format_bytes(needed)} free in {self._run_dir}.")
        state = filled_state(self._config, self._mesh)
        with contextlib.ExitStack() as reading:
            if self._catalog and "rows_per_second" in self._checklist.figures():
                open_loader = reading.enter_context(self._cold_loader(self._catalog))
                reading.enter_context(reading_meanwhile(self._peers, open_loader, self._plan))
            return check_save(self._peers, self._config, self._plan, state, self._scratch)

    def _restore(self) -> Finding:
        return check_restore(self._peers, self._config, self._mesh, self._scratch)

    def _keep_figures(self) -> Finding:
        path = self._peers.from_leader(
            "keeping the figures", lambda: str(write_doctor_figures(self._run_dir, self._figures()))
        )
        return Finding("figures", "ok", f"Saved in {path}, for `longstride plan` and `checkpoint.every: auto`.")

    def _recipe(self, catalog: Catalog) -> Recipe:
        config = self._config
        return build_recipe(config.data, catalog, seed=config.run.seed, batch_size=config.train.batch_size, excluded={})

    @contextlib.contextmanager
    def _cold_loader(self, catalog: Catalog) -> Iterator[OpenLoader]:
        """Opens loaders with an empty cache, which is a new folder inside the real cache."""
        data = self._config.data
        with contextlib.ExitStack() as cleanup:
            if data.cache.dir:
                real, request = Path(data.cache.dir), self._request.name
                self._peers.together("making a cache", lambda: cleanup.enter_context(scratch_folder(real, request)))
                cache = data.cache.model_copy(update={"dir": str(scratch_path(real, request))})
                data = data.model_copy(update={"cache": cache})
            vocab_size, rows = self._config.model.vocab_size, partial(local_rows, self._mesh)
            yield partial(Loader, self._recipe(catalog), catalog, data, vocab_size=vocab_size, rows=rows)
            self._peers.together("closing the loaders")
