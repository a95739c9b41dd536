import os
import platform
import subprocess
import sys
from unittest import mock

import jax
import pytest

from longstride.data.base.errors import InputError
from longstride.trainer.callbacks.base import CallbackContext
from longstride.trainer.callbacks.profiler import Profiler
from longstride.trainer.config import Config
from longstride.trainer.config.mesh import XlaConfig
from longstride.trainer.evaluation.loading import load_model
from longstride.trainer.metrics.events import Events
from longstride.trainer.parallel import gpu_flags, setup
from longstride.trainer.run.schedule import TrainingSchedule


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"})


def flags_on_a_gpu(**xla):
    os.environ["JAX_PLATFORMS"] = "cuda"
    setup.prepare_process(Config(xla=XlaConfig(**xla)))
    return os.environ["XLA_FLAGS"].split()


def test_the_installed_jaxlib_takes_the_flags_that_matter_and_the_users_own_win():
    os.environ["XLA_FLAGS"] = "--xla_gpu_enable_triton_gemm=true --xla_gpu_autotune_level=1"
    flags = flags_on_a_gpu(
        deterministic=True, flags="--xla_gpu_autotune_level=2 --xla_gpu_enable_while_loop_double_buffering=false"
    )
    assert len({flag.partition("=")[0] for flag in flags}) == len(flags)
    assert set(flags) >= {
        "--xla_gpu_enable_latency_hiding_scheduler=true",
        "--xla_gpu_deterministic_ops=true",
        *setup.PATIENT_FLAGS,
        *gpu_flags.network_flags(Config()),
        "--xla_gpu_enable_while_loop_double_buffering=false",
        "--xla_gpu_enable_triton_gemm=true",
        "--xla_gpu_autotune_level=1",
    }
    assert os.environ["NCCL_ALGO"] == "Ring"


def test_a_flag_of_ours_that_jaxlib_lacks_is_left_out_aloud(monkeypatch, caplog):
    caplog.set_level("INFO", "longstride")
    monkeypatch.setattr(gpu_flags, "OVERLAP_FLAGS", ("--xla_gpu_retired=true",))
    assert flags_on_a_gpu() == [*gpu_flags.GPU_FLAGS, *gpu_flags.network_flags(Config()), *setup.PATIENT_FLAGS]
    assert "--xla_gpu_retired" in caplog.text


@pytest.mark.parametrize("flag", ["--xla_misspelt=1", "--xla_gpu_autotune_level=high"])
def test_a_bad_flag_in_the_config_is_refused(flag):
    with pytest.raises(InputError, match=f"does not accept {flag}"):
        setup.set_xla_flags((), XlaConfig(flags=[flag]))


def test_a_cpu_run_sets_no_flags():
    setup.prepare_process(Config(xla=XlaConfig(keep_freed_memory=False)))
    assert "XLA_FLAGS" not in os.environ


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_freed_memory_is_kept_only_when_asked():
    script = """
import psutil
from longstride.trainer.parallel.allocator import keep_freed_memory
for ask in (lambda: None, keep_freed_memory):
    ask()
    before = psutil.Process().memory_info().rss
    block = b"x" * 50_000_000
    del block
    print(psutil.Process().memory_info().rss - before > 25_000_000)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "True"]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_a_large_process_gives_its_holes_back():
    script = """
import psutil, time
from longstride.trainer.parallel.allocator import keep_freed_memory
keep_freed_memory()
hole, fence = b"x" * 800_000_000, b"x" * 50_000_000
del hole
larger = b"x" * 900_000_000
deadline = time.monotonic() + 30
while psutil.Process().memory_info().rss > 1.3e9 and time.monotonic() < deadline:
    time.sleep(0.05)
print(psutil.Process().memory_info().rss)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) <= 1.3e9


def test_the_trace_holds_its_steps_and_no_others(tmp_path):
    config = Config(run={"dir": str(tmp_path)}, xla={"trace_from": 3, "trace_steps": 2})
    profiler = Profiler(CallbackContext(TrainingSchedule(config, None), 0, 6, 0, Events(None)))
    for step in range(1, 7):
        profiler.before_step(step, None)
        with jax.profiler.TraceAnnotation(f"marker-of-step-{step}"):
            pass
    (trace,) = tmp_path.rglob("*.xplane.pb")
    assert trace.is_relative_to(tmp_path / "trace")
    assert [step for step in range(1, 7) if f"marker-of-step-{step}".encode() in trace.read_bytes()] == [3, 4]


@pytest.mark.parametrize("has_driver", [False, True])
def test_a_python_call_skips_the_cuda_plugin_only_without_a_driver(monkeypatch, tmp_path, has_driver):
    os.environ.pop("JAX_PLATFORMS", None)
    imported = mock.Mock(**{"config.jax_platforms": None})
    monkeypatch.setattr(setup, "sys", mock.Mock(modules={"jax": imported}))
    monkeypatch.setattr(setup, "installed", dict.fromkeys)
    monkeypatch.setattr(setup, "_DRIVER_FILES", [tmp_path] * has_driver)
    with pytest.raises(InputError):
        load_model(tmp_path / "absent")
    assert imported.config.update.mock_calls == ([] if has_driver else [mock.call("jax_platforms", "cpu")])
