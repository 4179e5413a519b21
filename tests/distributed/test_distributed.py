import os
import re
import signal
import subprocess
import sys

import pytest

from kstgp_fast import distributed as kd

from ..support import ranks
from ..support.groups import LOOPBACK, PATIENCE, run_group, start_group
from ..support.networks import network


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "checks"), [(2, ranks.two_ranks), (3, ranks.three_ranks), (4, ranks.two_by_two)]
)
def test_ranks_match_one_process(count, checks):
    run_group(count, checks)


@pytest.mark.slow
def test_a_run_moves_between_meshes_through_its_checkpoints(tmp_path):
    stages = [(2, "units"), (3, "units"), (4, "2d"), (2, "fsdp")]
    for index, (count, kind) in enumerate(stages):
        run_group(count, ranks.resume_and_train, kind, tmp_path, 2 * index)
    run = ranks.Run(network(seed=1))
    assert kd.load_checkpoint(tmp_path, run.model, run.optimizer, extra=run.extra) == 8
    run.train(range(8, 12)).assert_matches(ranks.Run(network()).train(range(12)))


def test_a_survivor_fails_by_itself_when_a_rank_dies(tmp_path):
    processes = start_group(2, tmp_path, ranks.dies_in_mid_run).processes
    for process in processes:
        process.join(PATIENCE / 2)  # Sooner than the group's own timeout.
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    assert codes == [1, -signal.SIGKILL]


def losses(text):
    return {int(step): loss for step, loss in re.findall(r"step (\d+)/\d+  loss (\S+)", text)}


@pytest.mark.slow
def test_a_killed_torchrun_job_fails_and_resumes_with_the_same_losses(tmp_path):
    settings = ["--steps=100000", "--log-every=1", "--save-every=4", "--rows=16", "--bf16"]
    saving = [*settings, f"--checkpoints={tmp_path / 'run'}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--standalone", "--local-addr=127.0.0.1", ranks.EXAMPLE]
    environment = {**os.environ, **LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(
        [*torchrun, *saving], env=environment, stdout=subprocess.PIPE, text=True
    ) as job:
        try:
            printed = ""
            while "step 6/" not in printed:
                line = job.stdout.readline()
                assert line, "the job ended before its sixth step"
                printed += line
            os.kill(int(re.search(r"rank 1 is process (\d+)", printed)[1]), signal.SIGKILL)
            job.communicate(timeout=PATIENCE / 2)
        finally:
            job.terminate()
    assert job.returncode == 1

    saved = kd.latest_step(tmp_path / "run")
    stop, log = f"--stop-at={saved + 6}", tmp_path / "log"
    run_group(2, ranks.example, log, [*settings, stop], [*saving, stop])
    uninterrupted, resumed = map(losses, log.read_text().split(f"resumed after step {saved}"))
    assert list(resumed) == list(range(saved + 1, saved + 7))
    assert resumed.items() | losses(printed).items() <= uninterrupted.items()


def test_the_example_learns_while_it_changes_parallelism(tmp_path):
    settings = ["--steps=40", "--inputs=4", "--lr=0.1", f"--checkpoints={tmp_path / 'run'}"]
    stages = {"2d": 3, "fsdp": 6, "ddp": 40}
    runs = [[*settings, f"--parallel={kind}", f"--stop-at={stop}"] for kind, stop in stages.items()]
    run_group(2, ranks.example, tmp_path / "log", *runs)
    printed = (tmp_path / "log").read_text()
    assert re.findall(r"resumed after step (\d+)", printed) == ["3", "6"]
    first, second, last = map(float, re.findall(r"test RMSE / sd: (\S+)", printed))
    assert first > second > last
    assert last < 0.7
