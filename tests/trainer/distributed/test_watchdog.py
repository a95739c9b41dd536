"""A process with no supervisor ends itself when it is stuck."""

import signal

import pytest

from support.launching import stand_in_job


def test_a_stuck_rank_and_the_one_that_waits_both_show_their_phase_and_stacks(tmp_path):
    with stand_in_job(tmp_path) as job:
        job.plant("hang", rank=1, phase="data", step=2)
        ranks = [job.start_rank(rank, 2, "launch.deadlines={data: 2s, step: 2s}") for rank in range(2)]
        waiting, stuck = (job.result(rank).expect(70).err for rank in ranks)

    assert "Rank 1 made no progress for 2 s in phase data after step 2" in stuck and "in sleep_for_ever" in stuck
    assert "raise launch.deadlines.step" in waiting and "in meet" in waiting


@pytest.mark.slow
def test_a_hang_that_holds_the_interpreters_lock_ends_too(tmp_path):
    with stand_in_job(tmp_path) as job:
        job.plant("hang_holding_gil", phase="data")
        result = job.result(job.start_rank(0, 1, "launch.deadlines.data=1s"))

    assert result.code == -signal.SIGALRM and "in hold_the_interpreter" in result.err
