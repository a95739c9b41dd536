"""The local tier in one process: pieces, their placement, and what a start makes of local steps."""

import shutil

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from longstride.data.base.errors import CheckFailedError
from longstride.trainer.checkpoint.format.device_fingerprints import NonFiniteError
from longstride.trainer.checkpoint.policy.cadence import FailureHistory, SaveClock, young_daly
from longstride.trainer.checkpoint.restore import abstract
from longstride.trainer.checkpoint.tiers.local import transfer
from longstride.trainer.checkpoint.tiers.local.folder import HostFolder
from longstride.trainer.checkpoint.tiers.local.placement import Transfer, choose_keepers, plan_transfers
from longstride.trainer.config.checkpoint import CheckpointConfig
from support.commands import call
from support.runs import events, steps, tiny_config
from support.states import bits, files_of, mesh_of, opened, resume, state_at


@given(st.integers(1, 7), st.integers(1, 4), st.integers(1, 3), st.randoms())
def test_copies_are_on_different_hosts_and_each_device_keeps_as_many(count, each, copies, dice):
    hosts = dice.sample([host for host in range(count) for _ in range(each)], count * each)
    keepers = choose_keepers(hosts, copies)
    assert keepers[0] == tuple(range(len(hosts))) and all(sorted(copy) == list(keepers[0]) for copy in keepers)
    assert {len({hosts[device] for device in devices}) for devices in zip(*keepers, strict=True)} == {
        min(copies, count)
    }


@given(st.integers(2, 6), st.integers(1, 3), st.randoms())
def test_transfers_make_every_rank_whole_after_one_is_lost_and_the_rest_are_shuffled(count, each, dice):
    ranks = [rank for rank in range(count) for _ in range(each)]
    keepers = choose_keepers(ranks, 2)
    whole = [{p for copy in keepers for p, device in enumerate(copy) if ranks[device] == r} for r in range(count)]
    held = dice.sample([set(), *whole[1:]], count)
    after = [set(pieces) for pieces in held]
    for moves in plan_transfers(keepers, ranks, held):
        assert len({move.source for move in moves}) == len({move.target for move in moves}) == len(moves)
        for move in moves:
            assert move.piece in held[ranks[move.source]]
            after[ranks[move.target]].add(move.piece)
    assert all(needed <= found for needed, found in zip(whole, after, strict=True))
    assert plan_transfers(keepers, ranks, whole) == []


def test_any_sharding_comes_back_from_the_second_copies_and_replicas_share_the_work(monkeypatch):
    mesh, random = Mesh(np.array(jax.devices()).reshape(2, 1, 2, 2), ("w", "x", "y", "z")), np.random.default_rng(0)
    arrays = {
        "split": (random.normal(size=(4, 8)).astype(np.float32), P("z", ("w", "y"))),
        "partly": (random.normal(size=(3, 6, 5)).astype(jax.numpy.bfloat16), P(None, "y", "x")),
        "whole": (np.array([-0.0, 1e-45, 3], np.float32), P()),
        "flags": (random.random(18) < 0.5, P("w")),
        "scalar": (np.int32(7), P()),
    }
    state = {name: jax.device_put(values, NamedSharding(mesh, spec)) for name, (values, spec) in arrays.items()}
    wanted = {name: abstract(array) for name, array in state.items()}
    keepers, size = choose_keepers([0, 0, 1, 1, 2, 2, 3, 3], 2), transfer.piece_bytes(wanted)
    assert size == 4 * 4 + 12 * 2 + 4 + 3 + 4
    both = {piece: b"".join(map(bytes, parts)) for piece, parts in _as_bytes(transfer.cut(state, keepers)).items()}
    assert all(content[:size] == content[size:] for content in both.values())  # One process keeps both here.
    second = {piece: np.frombuffer(content[size:], np.uint8) for piece, content in both.items()}
    monkeypatch.setattr(transfer, "_CHUNK_BYTES", 32)
    received = transfer.exchange(mesh, [Transfer(piece, keepers[1][piece], piece) for piece in second], second, size)
    restored = transfer.assemble(received, wanted)
    assert bits(restored) == bits(state) and all(restored[name].sharding == state[name].sharding for name in state)


def _as_bytes(pieces):
    return {piece: [part.view(np.uint8) for part in parts] for piece, parts in pieces.items()}


@pytest.fixture
def tier(tmp_path):
    return {"local": {"dir": str(tmp_path / "memory/{host}")}}


def train(run, plan, mesh=None, **settings):
    """Save the steps, those in a tuple to the run folder, and die."""
    job = opened(run, **settings)
    job.restore_latest(state_at(0, mesh))
    for step in plan:
        save, step = (job.save, step[0]) if isinstance(step, tuple) else (job.local.save, step)
        save(step, state_at(step, mesh), {"note": {"step": step}})
        job.join()
        assert job.failure is None and job.local.failure is None
    job.close()


def saves_in(tmp_path):
    return {int(path.name.split("-")[0]): path for path in tmp_path.glob("memory/*/*/*/*")}


def test_the_newest_step_of_either_tier_is_restored_and_two_local_ones_are_kept(tmp_path, tier):
    run = tmp_path / "run"
    train(run, [1, (2,), 3, 4, 5], keep=1, **tier)
    assert sorted(saves_in(tmp_path)) == [4, 5] and steps(run) == [2]
    assert resume(run, **tier) == 5 and events(run, "restored")[-1]["tier"] == "local"
    train(run, [(5,)], **tier)  # As at the end of a job that went on from its last step.
    assert resume(run, **tier) == 5 and events(run, "restored")[-1]["tier"] == "working"
    assert not events(run, "rewound")


@pytest.mark.parametrize("how", ["flip", "truncate", "swap", "older", "lose", "item", "manifest", "forged"])
def test_a_damaged_step_is_never_restored(tmp_path, tier, how, caplog):
    run, mesh = tmp_path / "run", mesh_of(2, 2)
    train(run, [(1,), 2, 3], mesh, **tier)
    saves = saves_in(tmp_path)
    piece, content = saves[3] / "1", (saves[3] / "1").read_bytes()
    flipped = content[:9] + bytes([content[9] ^ 1]) + content[10:]
    if how == "lose":
        piece.unlink()
    elif how in ("item", "manifest"):
        path = run / "local-steps/3" / ("items/note.json" if how == "item" else "longstride.json")
        path.write_text(path.read_text().replace("3", "4"))
    elif how == "forged":  # Damaged in the host's memory, before the checksum was taken.
        folder = HostFolder(tier["local"]["dir"], run, saves[3].parent.name[:-2], 0)
        folder.write(saves[3].name, {1: [np.frombuffer(flipped[:-8], np.uint8)]})
    else:
        others = {"swap": (saves[3] / "2").read_bytes(), "older": (saves[2] / "1").read_bytes()}
        piece.write_bytes((others | {"flip": flipped, "truncate": content[:5]})[how])
    assert resume(run, mesh, **tier) == 2 and "Local step 3 cannot be restored" in caplog.text
    assert ("fingerprint" in events(run, "local_step_lost")[0]["cause"]) == (how == "forged")


def test_with_no_copy_left_the_run_folder_is_used_and_the_lost_steps_never_return(tmp_path, tier, caplog):
    run = tmp_path / "run"
    train(run, [(1,), 2, 3], **tier)
    shutil.copytree(run / "local-steps", tmp_path / "manifests")
    (tmp_path / "memory").rename(tmp_path / "away")
    assert resume(run, **tier) == 1
    assert "No host has an intact copy" in caplog.text and "falls back to step 1" in caplog.text
    (tmp_path / "away").rename(tmp_path / "memory")
    shutil.copytree(tmp_path / "manifests", run / "local-steps", dirs_exist_ok=True)
    assert resume(run, **tier) == 1


def test_a_changed_mesh_falls_back_to_the_run_folder(tmp_path, tier, caplog):
    train(tmp_path / "run", [(1,), 2], mesh_of(2, 2), **tier)
    assert resume(tmp_path / "run", mesh_of(1, 1), **tier) == 1 and "another mesh" in caplog.text


def test_another_run_and_a_copy_of_this_one_neither_take_its_steps_nor_delete_them(tmp_path, tier):
    train(tmp_path / "run", [(1,), 7], **tier)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert resume(tmp_path / "copy", **tier) == 1 and resume(tmp_path / "other", **tier) is None
    for name in ("copy", "other"):
        train(tmp_path / name, [2, 3, 4], **tier)
    assert resume(tmp_path / "run", **tier) == 7
    shutil.rmtree(tmp_path / "run")
    train(tmp_path / "run", [1], **tier)
    assert 7 not in saves_in(tmp_path)


def test_the_run_can_go_back_to_a_local_step_and_stops_if_that_was_its_last(tmp_path, tier):
    run = tmp_path / "run"
    train(run, [2, 3, (4,)], **tier)
    job = opened(run, **tier)
    assert job.go_back(range(3), state_at(0), lambda *_: None, "test").step == 2
    job.close()
    assert resume(run, **tier) == 2
    shutil.rmtree(tmp_path / "memory")
    with pytest.raises(CheckFailedError, match="no good one is left"):
        resume(run, **tier)


def test_a_step_that_was_never_sealed_does_not_stay_behind_a_local_one(tmp_path, tier):
    run = tmp_path / "run"
    train(run, [(1,), (2,), 3], **tier)
    (run / "checkpoints/2/seal.json").unlink()
    assert resume(run, **tier) == 3 and [path.name for path in (run / "checkpoints").iterdir()] == ["1"]


def test_a_folder_that_cannot_be_written_costs_only_the_local_saves(tmp_path, tier, caplog):
    (tmp_path / "memory").write_text("a file")
    with opened(tmp_path / "run", **tier) as job:
        job.local.save(1, state_at(1), {})
        job.save(2, state_at(2))
    assert "Step 1 was not saved locally" in caplog.text and steps(tmp_path / "run") == [2]


def test_a_state_that_is_not_finite_is_refused(tmp_path, tier):
    job = opened(tmp_path / "run", **tier)
    job.local.save(1, {"x": jax.device_put(np.float32("nan"), state_at(0)["step"].sharding)}, {})
    with pytest.raises(NonFiniteError):
        job.local.save(2, state_at(2), {})
    assert job.state_is_unfit and not files_of(tmp_path / "memory")
    job.close()


def test_each_tier_has_its_own_automatic_interval_and_a_restart_does_not_put_the_durable_save_off():
    config = CheckpointConfig(every="auto", mean_time_between_failures="9000s", local={"dir": "/x", "lost_share": 0.1})
    story = [
        {"event": "start", "time": 0},
        {"event": "sealed", "time": 100},
        {"event": "saved_locally", "time": 1000, "blocked_seconds": 0.25},
    ]
    clock = SaveClock.with_local_tier(config, FailureHistory.from_events(story, {}), story)
    assert clock.local.interval == young_daly(0.25, 10_000 / 2) and clock.interval == young_daly(10, 91_000)
    clock.step_done(clock.interval - 901)
    assert clock.local.due and not clock.due
    clock.passed(10)  # The interval has grown a little with the time that passed without a failure.
    assert clock.due


@pytest.mark.parametrize(
    ("setting", "message"),
    [("every=10 steps", "set dir too"), ("dir=/x/{rank}", "only {host}"), ("dir=file-b://x", "is a URL")],
)
def test_bad_settings_are_refused(tmp_path, setting, message):
    assert message in call("plan", tiny_config(tmp_path), f"checkpoint.local.{setting}").expect(2).err
