from types import SimpleNamespace

import pytest

from longstride.trainer import step
from longstride.trainer.config.loader import load_config
from longstride.trainer.config.mesh import MeshConfig
from longstride.trainer.costs.memory import StepMemory
from support.models import tiny


def memory(*overrides):
    return StepMemory(load_config("8b", overrides), MeshConfig().sizes(8), (256, 8192))


def test_remat_adds_flops_but_less_than_a_forward_pass():
    steps = [memory(f"model.remat={remat}") for remat in ("none", "dots", "attention", "full")]
    none, dots, attention, full = (each.recomputed(each.remat(72e9)) for each in steps)
    assert 0 == none == dots < attention < full < 1 / 3


def test_auto_fills_whatever_memory_there_is_and_recomputes_less_with_more():
    auto, recomputed = memory(), []
    for available in range(36 * 10**9, 60 * 10**9, 10**9):
        remat = auto.remat(available)
        assert [layer for group in remat for layer in group.layers] == list(range(32))
        assert available - 0.3e9 < auto.estimate(remat, available).total <= available
        recomputed.append(auto.recomputed(remat))
    assert recomputed == sorted(recomputed, reverse=True)
    assert recomputed[0] > 0.15
    assert auto.recomputed(auto.remat(80e9)) == 0
    assert auto.remat(1e9) == memory("model.remat=full").remat(None)


@pytest.mark.parametrize(("remat", "compilations"), [("auto", 2), ("dots", 1)])
def test_auto_keeps_less_if_the_compiler_needs_more_than_was_estimated(monkeypatch, remat, compilations):
    config, mesh = tiny(f"model.remat={remat}", "model.layers=8")
    estimates, seen = StepMemory(config, mesh.shape, (8, 64)), []
    usable = estimates.estimate(estimates.remat(None), None).total + 1e5
    config, mesh = tiny(f"model.remat={remat}", "model.layers=8", f"cluster.gpu_memory={int(usable / 0.9)} B")

    def compile(kept):
        seen.append(kept)
        return estimates.estimate(kept, None).total + 1e6

    monkeypatch.setattr(step, "trace_step", lambda config, mesh, shape, kept, _: SimpleNamespace(lower=lambda: kept))
    monkeypatch.setattr(step, "device_bytes", lambda size: (0, size))
    needed, kept = step.compile_step(config, mesh, (8, 64), compile)
    assert (len(seen), kept, needed <= usable) == (compilations, seen[-1], remat == "auto")
