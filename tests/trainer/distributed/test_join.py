"""What a rank settles as it joins its job. A shell script stands in for nvidia-smi, and a folder for sysfs."""

import fcntl
import os
import shutil
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

from longstride.data.base.errors import FaultError, InputError
from longstride.trainer.config import Config
from longstride.trainer.config.loader import with_overrides
from longstride.trainer.distributed import cuda_libraries, gpus, join, numa
from longstride.trainer.distributed.cuda_libraries import Libraries, check_libraries
from longstride.trainer.distributed.heartbeat import HEARTBEAT_FILE_VARIABLE, read_heartbeat
from longstride.trainer.distributed.phase_tracker import PhaseTracker
from longstride.trainer.metrics.events import Events
from support.gpu_host import plant_gpus
from support.light_ranks import light_ranks
from support.runs import Ranks


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Plants GPUs beside these cores."""

    def plant(*cores):
        monkeypatch.setattr(os, "environ", os.environ | plant_gpus(tmp_path, cores))
        monkeypatch.setattr(numa, "_PCI_DEVICES", tmp_path / "pci")
        gpus.driver_gpus.cache_clear()

    yield plant
    gpus.driver_gpus.cache_clear()


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        (None, ["a", "a", "b", "b"]),
        ("3, 0", ["b", "a"]),
        ("GPU-2f,GPU-1f00", ["b", "a"]),
        ("2,-1,0", ["b"]),
        ("MIG-5c89,7", [None, None]),
        ("NoDevFiles", []),
    ],
)
def test_each_visible_gpu_is_traced_to_its_cores(host, monkeypatch, listed, expected):
    host("0-3,8-11", "0-3,8-11", "4-7,12", "4-7,12")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    env = {} if listed is None else {"CUDA_VISIBLE_DEVICES": listed}
    found = [numa.cores_beside(gpus.pci_addresses(env, [index])) for index in range(gpus.visible_gpus(env))]
    assert found == [{"a": {0, 1, 2, 3, 8, 9, 10, 11}, "b": {4, 5, 6, 7, 12}}.get(node) for node in expected]


@pytest.mark.parametrize(
    ("allowed", "chosen"),
    [(range(112), range(56)), (range(4, 112), range(4, 56)), (range(14), None), (range(55, 69), None), ([99], None)],
    ids=["all", "cores kept for the system", "bound by Slurm", "one core is near", "none is near"],
)
def test_the_cores_that_slurm_chose_are_respected(allowed, chosen):
    assert numa.choose_cores(set(range(56)), set(allowed)) == (chosen and set(chosen))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize("own", [[1], [0, 1]])
def test_a_rank_with_no_agent_binds_all_its_threads_and_several_gpus_launch_as_a_group(host, own):
    allowed, done = os.sched_getaffinity(0), threading.Event()
    host(*[str(min(allowed))] * 2)
    (thread := threading.Thread(target=done.wait)).start()
    try:
        join._prepare_for_gpus(own)
        assert os.sched_getaffinity(0) == os.sched_getaffinity(thread.native_id) == {min(allowed)}
    finally:
        done.set()
        numa.bind(allowed)
    assert os.environ.get("NCCL_LAUNCH_MODE") == ("GROUP" if len(own) > 1 else None)


@pytest.mark.parametrize(
    ("nccl", "cudnn", "count", "capability", "overrides", "cure"),
    [
        (22902, 92500, 2, 9.0, [], "NCCL 2.29.2 .* pip install 'nvidia-nccl-cu1[23]>=2.29.3'"),
        (22902, 92500, 1, 9.0, [], None),
        (22903, 91701, 8, 10.0, ["xla.deterministic=true"], "cuDNN 9.17.1 .* 'nvidia-cudnn-cu1[23]>=9.25.0'"),
        (22903, 91800, 8, 10.0, ["xla.deterministic=true"], None),
        (22903, 91701, 8, 9.0, ["xla.deterministic=true"], None),
        (22903, 91701, 8, 10.0, ["xla.deterministic=true", "model.attention=blockwise"], None),
        (None, None, 8, 10.0, ["xla.deterministic=true"], None),
    ],
)
def test_old_libraries_are_refused_where_they_matter(nccl, cudnn, count, capability, overrides, cure):
    old, new, config = (
        Libraries("old", nccl, cudnn),
        Libraries("new", 23000, 92900),
        with_overrides(Config(), overrides),
    )
    if cure is None:
        check_libraries([old, new], config, count, capability)
        return
    with pytest.raises(InputError, match=cure):
        check_libraries([old, old], config, count, capability)
    with pytest.raises(FaultError, match=f"^Rank 1 on old: {cure}"):
        check_libraries([new, old], config, count, capability)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_versions_are_those_of_the_copies_that_are_loaded(tmp_path):
    source = "int ncclGetVersion(int *v) { *v = 22707; return 0; } long cudnnGetVersion(void) { return 92301; }"
    for name in ("libnccl.so.2", "libcudnn.so.9"):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{name}", "-o", tmp_path / name]
        subprocess.run(command, input=source, text=True, check=True)
    script = f"import ctypes, sys; from {cuda_libraries.__name__} import loaded_libraries\n"
    script += "[ctypes.CDLL(path) for path in sys.argv[1:]]; print(*loaded_libraries('here'))"
    assert subprocess.check_output([sys.executable, "-c", script, *tmp_path.iterdir()]).split() == [
        b"here",
        b"22707",
        b"92301",
    ]


def test_on_gpus_the_steps_after_a_new_program_may_wait_for_nccl(tmp_path, monkeypatch):
    jax.devices()
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setenv(HEARTBEAT_FILE_VARIABLE, str(tmp_path / "pulse"))
    with (tmp_path / "pulse").open("w+") as pulse:
        tracker = PhaseTracker(with_overrides(Config(), [f"run.dir={tmp_path}", "launch.deadlines.step=20s"]))

        def after(steps):
            for step in range(steps):
                tracker.step_done(step)
            heartbeat = read_heartbeat(pulse.fileno())
            return heartbeat.deadline, heartbeat.pace is not None

        tracker.begin(Events(None), 0)
        assert [after(0), after(3), after(10)] == [(1800, False), (20, False), (20, True)]
        with tracker.phase("save"):
            jax.jit(lambda x: x + 1)(np.float32(1))
        assert [after(0), after(10)] == [(1800, False), (20, True)]
        tracker.close("done")


def test_locks_are_proved_from_another_rank(tmp_path, monkeypatch):
    with light_ranks(3) as on_all:
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # As on GPFS.
        assert on_all(lambda peers: join.check_shared_folder(peers, tmp_path)) == [None] * 3
        monkeypatch.setattr(fcntl, "fcntl", lambda *_: None)  # As on Lustre with localflock.
        errors = on_all(lambda peers: join.check_shared_folder(peers, tmp_path))
    assert all(isinstance(error, InputError) and "within one host only" in str(error) for error in errors)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["no_proxy", "no_grpc_proxy"])
def test_the_users_own_exceptions_from_the_proxy_stay(monkeypatch, name):
    monkeypatch.setattr(os, "environ", {name: ".site,10.0.0.0/8"})
    join.bypass_proxy("node1")
    assert os.environ["no_grpc_proxy"] == "node1,.site,10.0.0.0/8"  # noqa: SIM112


JOINS = """
from longstride.trainer.config.loader import load_config
from longstride.trainer.distributed.join import joined
with joined(load_config("smoke", ["launch.deadlines.start=60s"])):
    print("joined", flush=True)
"""


def test_ranks_meet_although_the_site_has_a_proxy(tmp_path):
    closed = os.environ["AWS_ENDPOINT_URL"]  # The tests' own port, which refuses every connection.
    proxies = [f"{name}_proxy={closed}" for name in ("grpc", "https", "http")]
    command = ["env", "no_proxy=", *proxies, sys.executable, "-P", "-c", JOINS]
    output = Ranks(2, logs=tmp_path, command=command).expect(0).err
    assert output.count("joined") == 2 and "proxy" not in output
