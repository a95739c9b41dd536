import jax
import jax.numpy as jnp
import numpy as np
import pytest

from longstride.trainer.kernels import cpu_experts
from longstride.trainer.kernels.grouped import Loop
from longstride.trainer.kernels.precision import Precision
from longstride.trainer.kernels.seating import Queues
from support.experts import ROUTINGS, assert_layer_follows_definition


@pytest.mark.parametrize(("dtype", "tolerance", "work"), [("float32", 1e-5, 1), ("bfloat16", 0.01, 2**21)])
def test_the_loops_give_the_plain_layer_however_the_tokens_fall(monkeypatch, dtype, tolerance, work):
    monkeypatch.setattr(cpu_experts, "_WORK_PER_LOOP", work)
    assert_layer_follows_definition(Loop(Precision(dtype, on_cpu=True)), dtype, ROUTINGS, tolerance, width=96)


@pytest.mark.parametrize(
    ("experts", "choices", "matrix_size"),
    [(7, 500, 2**30), (64, 3, 1), (16, 400, 2**20), (1, 1024, 2**20), (8, 2, 2**30)],
)
def test_each_choice_gets_a_row_of_its_own_in_a_turn_of_its_expert(experts, choices, matrix_size):
    random = np.random.default_rng(0)
    plan = jax.jit(lambda chosen: cpu_experts._Turns.of(Queues.of(chosen, experts), choices, matrix_size))
    for evenness in np.geomspace(0.02, 50, 200):
        chosen = random.choice(experts, (choices, 1), p=random.dirichlet([evenness] * experts))
        turns = jax.device_get(plan(chosen))
        owners = np.repeat(turns.experts, np.repeat(turns.tiles * turns.tile, 2))
        assert len(owners) <= len(turns.seating.choice) and turns.tiles.max() <= turns.loops
        assert len(turns.seating.choice) >= 2 * turns.loops * turns.tile  # The longest loop's slice.
        assert (owners[turns.seating.row] == chosen).all() and len(np.unique(turns.seating.row)) == choices


def test_a_tokens_result_does_not_depend_on_where_the_others_go(monkeypatch):
    """Or a replay with the rows on other devices would differ."""
    monkeypatch.setattr(cpu_experts, "_WORK_PER_LOOP", 1)
    random, mlps = (
        np.random.default_rng(0),
        cpu_experts.CpuExperts(Precision("float32", True), lambda a, b, c: a * b * c),
    )
    x, gates = jnp.float32(random.standard_normal((600, 256))), jnp.float32(random.random((600, 3)))
    stacks = {name: jnp.array(random.standard_normal((8, 256, 256), np.float32)) for name in ("gate", "up", "down")}

    @jax.jit
    def first_tokens(chosen):
        y, backward = jax.vjp(lambda x: mlps(x, Queues.of(chosen, 8), gates, stacks, stacks, chosen.size), x)
        return jnp.stack([y, *backward(x)])[:, :8]

    own = (np.arange(8)[:, None] + np.arange(3)) % 8
    crowds = (np.argsort(random.random((592, 8)) + np.linspace(0, skew, 8))[:, :3] for skew in (0, 1, -3))
    wanted, *others = (np.asarray(first_tokens(np.concatenate([own, crowd]))) for crowd in crowds)
    assert wanted.all() and all((each == wanted).all() for each in others)
