import json
import statistics

import pytest

from longstride.tools.planner.measured import read_run
from longstride.trainer.config.loader import load_config
from longstride.trainer.costs.size import flops_per_token
from support.commands import call
from support.plans import input_named, plan, warnings_about
from support.runs import metrics, tiny_config


@pytest.fixture(scope="module")
def pilot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pilot")
    config = tiny_config(folder)
    call("train", config, "train.length=10 steps").expect(0)
    return config, folder / "run"


def doctor_file(folder, **figures):
    (folder / "doctor.json").write_text(
        json.dumps({"version": 1, "device_kind": "NVIDIA B200", "devices": 5120} | figures)
    )
    return f"run.dir={folder}"


def test_a_run_that_has_trained_is_planned_at_its_own_pace(pilot):
    config, run = pilot
    report = plan(config)
    rate = statistics.median(record["tokens_per_second"] for record in metrics(run) if record["tokens_per_second"])
    assert report["compute"]["tokens_per_second"] == pytest.approx(rate)
    assert (report["machine"]["gpu"], report["machine"]["devices"], report["compute"]["cost"]) == ("cpu", 8, 0)
    assert input_named(report, "Pace")["basis"] == "measured"
    assert plan(config, "--ignore-measured")["machine"]["gpu"] == "H100"
    call("plan", config).expect(0)


def test_a_step_is_measured_at_the_length_of_its_own_phase(tmp_path):
    config = tiny_config(tmp_path)
    call("train", config, "train.length=6 steps", "data.phases=[{after: 1 step, seq_len: 128}]").expect(0)
    flops = [flops_per_token(load_config(config).model, n) for n in (load_config(config).data.seq_len, *[128] * 5)]
    rates = [record["tokens_per_second"] * each for record, each in zip(metrics(tmp_path / "run"), flops, strict=True)]
    assert read_run(tmp_path / "run").model_flops == pytest.approx(statistics.median(rates) / 8)


def test_a_pilot_lends_its_rate_to_a_larger_model_but_not_its_save_times(pilot):
    config, run = pilot
    small, large = plan(config), plan(config, "run.dir=/absent", "model.dim=512", "--measured", run)
    assert large["compute"]["device_flops"] == pytest.approx(small["compute"]["device_flops"])
    assert large["compute"]["tokens_per_second"] < small["compute"]["tokens_per_second"] / 10
    assert warnings_about(large, "save times")
    assert input_named(large, "Until a save")["basis"] == "assumed"


def test_figures_from_another_kind_of_device_are_passed_over_aloud(pilot):
    report = plan("500b", "--measured", pilot[1])
    assert warnings_about(report, "they are from cpu")
    assert {item["basis"] for item in report["inputs"]} == {"assumed"}


def test_the_doctors_figures_replace_stated_ones(tmp_path):
    times = {"save_stall_seconds": 7, "write_seconds": 600, "save_seconds": 900, "restore_seconds": 200}
    report = plan("500b", doctor_file(tmp_path, read_rate=3e10, checkpoint_bytes=6 * 10**12, **times))
    expected = {"stall": 7, "write": 600, "verify": 300, "restore": 200}
    assert {key: report["saving"]["times"][key] for key in expected} == pytest.approx(expected)
    assert input_named(report, "Read rate")["basis"] == "measured"
    assert "in place of cluster.storage.write" in input_named(report, "Write rate")["origin"]
    assert len(warnings_about(report, "below its target")) == 2


@pytest.mark.parametrize(("figures", "message"), [({"version": 2}, "format version 2"), ({"read_rate": -1}, "damaged")])
def test_a_doctors_file_that_cannot_be_trusted_is_refused(tmp_path, figures, message):
    assert message in call("plan", "500b", doctor_file(tmp_path, **figures)).expect(2).err
