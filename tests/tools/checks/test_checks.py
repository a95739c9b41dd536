"""Each check passes on the real code, and fails when the bug that it looks for is planted."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from longstride.data import packing
from longstride.data.packing import Packing, Windows
from longstride.tools.checks import model as checks
from longstride.tools.checks.resume import check_resume
from longstride.tools.checks.subject import Subject
from longstride.trainer import resume, step
from longstride.trainer.config.loader import load_config
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.model.parts.grouped_query import GroupedQueryAttention
from longstride.trainer.state import init_state
from support.commands import call
from support.models import tiny
from support.runs import Ranks, snapshot, tiny_config, wait_until

TOKENS = np.random.default_rng(0).integers(203, size=(2, 17))
BATCH = packing.pack(Windows(TOKENS, None), Packing(False, False, False))


@pytest.fixture(scope="module")
def weights():
    return init_state(*tiny("model.layers=1"))


@pytest.fixture
def subject(weights):
    """It is compiled at its first use, and so with whatever bug the test has planted by then."""
    return Subject(*tiny("model.layers=1", "optimizer.lr=2e-2"), jax.tree.map(jnp.copy, weights))


def plant_attention(monkeypatch, visible):
    """Attention under which query q sees key k where `visible(q, k, query's segment, key's segment)`."""

    def attend(self, block, x):
        segments = block.context.segment_ids
        places = jnp.arange(segments.shape[1])
        seen = visible(places[None, :, None], places[None, None, :], segments[:, :, None], segments[:, None, :])
        return (seen / seen.sum(axis=-1, keepdims=True) @ x.reshape(*segments.shape, -1)).reshape(x.shape)

    monkeypatch.setattr(GroupedQueryAttention, "apply", attend)


def plant_in_loss(monkeypatch, spoil):
    real = step.loss_and_gradients
    monkeypatch.setattr(step, "loss_and_gradients", lambda *inputs: spoil(real, *inputs))


def assert_fails(verdict, detail):
    assert verdict.passed is False and detail in verdict.detail, verdict


@pytest.mark.slow
def test_all_pass_and_the_run_folder_is_not_touched(tmp_path):
    config, scratch = tiny_config(tmp_path), tmp_path / "scratch"
    for folder in (tmp_path / "run", scratch):
        folder.mkdir()
    (tmp_path / "run" / "STOP").write_text("A stop file would keep a job in this folder from starting.")
    before = snapshot(tmp_path), set(tmp_path.rglob("*"))
    elsewhere = (f"checkpoint.archive.path={tmp_path / 'archive'}", f"data.cache.dir={tmp_path / 'cache'}")
    report = call("check", config, *elsewhere, "optimizer.lr=1e-2", "--scratch", scratch, "--json").expect(0).json
    assert report["passed"]
    assert {name: check["passed"] for name, check in report["checks"].items()} == dict.fromkeys(
        ("future", "documents", "padding", "decoding", "fit", "resume"), True
    ) | {"level": None}
    assert (snapshot(tmp_path), set(tmp_path.rglob("*"))) == before


@pytest.mark.slow
@pytest.mark.usefixtures("one_device")
def test_a_failed_check_exits_1_and_stream_packing_needs_no_document_check(tmp_path):
    overrides = ("optimizer.lr=0", "data.packing=stream", "train.length=1 step")
    report = call("check", tiny_config(tmp_path), *overrides, "--fit-steps", 3, "--json").expect(1).json
    assert not report["passed"]
    assert [check["passed"] for check in report["checks"].values()] == [True, None, True, True, None, False, None]
    assert not (tmp_path / "run").exists()


def test_attention_one_position_ahead_is_found(monkeypatch, subject):
    plant_attention(monkeypatch, lambda q, k, ours, theirs: (k <= q + 1) & (ours == theirs))
    assert_fails(checks.check_future(subject, BATCH), "from position 1 on moved the loss at position 0")


def test_labels_that_are_not_shifted_are_found(subject):
    assert_fails(checks.check_future(subject, BATCH._replace(labels=BATCH.tokens)), "labels")


def test_attention_across_documents_is_found(monkeypatch, subject):
    plant_attention(monkeypatch, lambda q, k, ours, theirs: (k <= q) & (ours >= 0))
    assert checks.check_future(subject, BATCH).passed
    assert_fails(checks.check_documents(subject, BATCH), "in another document")


def test_a_packer_that_joins_documents_is_found(monkeypatch, subject):
    assert checks.check_documents(subject, BATCH).passed
    monkeypatch.setattr(checks, "pack", lambda rows, mode: packing.pack(rows, replace(mode, mask_attention=False)))
    assert_fails(checks.check_documents(subject, BATCH), "in another document")


def test_attention_to_padding_is_found(monkeypatch, subject):
    plant_attention(monkeypatch, lambda q, k, ours, theirs: ((k <= q) & (ours == theirs)) | (theirs == 0))
    assert_fails(checks.check_padding(subject, BATCH), "changing the padding moved the loss at position 0")


def test_a_loss_that_scores_padding_is_found(monkeypatch, subject):
    def unmasked(real, config, mesh, params, batch, *rest):
        return real(config, mesh, params, batch._replace(loss_mask=jnp.ones_like(batch.loss_mask)), *rest)

    plant_in_loss(monkeypatch, unmasked)
    assert_fails(checks.check_padding(subject, BATCH), "a padded step has the loss")


def test_a_mean_that_counts_padding_is_found(monkeypatch, subject):
    def diluted(real, config, mesh, params, batch, *rest):
        loss, *others = real(config, mesh, params, batch, *rest)
        return loss * batch.loss_mask.mean(), *others

    plant_in_loss(monkeypatch, diluted)
    assert_fails(checks.check_padding(subject, BATCH), "a padded step has the loss")


@pytest.mark.slow
@pytest.mark.parametrize("bug", [None, "gradients of the wrong labels"])
def test_a_batch_is_fitted_unless_the_gradients_are_wrong(monkeypatch, subject, bug):
    def misled(real, config, mesh, params, batch, *rest):
        _, *others = real(config, mesh, params, batch._replace(labels=batch.tokens), *rest)
        return real(config, mesh, params, batch, *rest)[0], *others

    if bug:
        plant_in_loss(monkeypatch, misled)
    assert checks.check_fit(subject, BATCH, 200).passed is (bug is None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forget", "detail"),
    [
        (
            lambda at: replace(
                at, state=at.state._replace(optimizer=at.state.optimizer | {"updates": at.state.step * 0})
            ),
            "step 4 had the loss",
        ),
        (lambda at: replace(at, iterator=resume.state_after(0)), "step 3 had the batch_hash"),
    ],
    ids=["Adam's count", "the data position"],
)
@pytest.mark.usefixtures("one_device")
def test_state_that_a_restore_forgets_is_found(monkeypatch, tmp_path, forget, detail):
    resumed = resume.Resumer._resumed
    monkeypatch.setattr(resume.Resumer, "_resumed", lambda *arguments: forget(resumed(*arguments)))
    assert_fails(check_resume(load_config(tiny_config(tmp_path)), 30, tmp_path, Peers()), detail)


@pytest.mark.chaos
def test_all_pass_on_two_hosts(tmp_path):
    config = tiny_config(tmp_path)
    hosts = ("--processes", 2, "--devices-per-process", 2, "mesh.tensor=2", "train.microbatches=2")
    report = call("check", config, *hosts, "model.compute_dtype=bfloat16", "optimizer.lr=1e-2", "--json").expect(0).json
    passed = {name: check["passed"] for name, check in report["checks"].items()}
    assert passed.pop("level") is None and list(passed.values()) == [True] * 6  # `level` needs model.base.
    assert list(tmp_path.iterdir()) == [config]


def test_a_terminated_check_leaves_no_scratch_folder(tmp_path):
    config = tiny_config(tmp_path)
    with Ranks(1, "check", config, "--processes", 2, logs=tmp_path) as sender:
        wait_until(lambda: list(tmp_path.glob(".longstride-scratch-*/ranks.json")), "the ranks to start")
        sender.processes[0].terminate()
        sender.expect(130)
    assert not list(tmp_path.glob(".longstride-*"))
