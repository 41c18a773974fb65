"""A job on Gloo that fails in one way after another."""

import re
from pathlib import Path

import kubecollective as kc
from hack.waiting import wait_for
from kubecollective_worker.host import procfs
from tests.local_groups import processes, send_signal

SCRIPT = Path(__file__).with_name("faulty_job.py")


def test_a_job_restarts_in_place_names_the_failed_rank_and_lets_the_others_save(
    tmp_path, monkeypatch
):
    def inject(rank, fault):
        (tmp_path / f"fault-{rank}").write_text(fault)

    def printed(rank, text):
        wait_for(lambda: (rank, f"{text}\n") in lines, f"rank {rank} to print {text!r}", 150)

    def pids(pattern):
        return [pid for pid, title in processes(group.folder).items() if re.match(pattern, title)]

    def status_once(condition, what):
        return wait_for(lambda: condition(status := group.status()) and status, what, 150)

    def restarted(count):
        for rank in (0, 1):
            printed(rank, f"restart {count} total 3")
        status = status_once(lambda s: (s.phase, s.restarts) == ("Ready", count), "the restart")
        assert len(pids("sleep 98765")) == 2
        assert pids("ray::Rank") == []
        return status.last_failure

    spec = {
        "workers": [{"replicas": 2, "command": ["sh", "-c", 'python "$0"; exit $?', str(SCRIPT)]}],
        "recovery": {"failOnExitCodes": [42], "hangTimeoutSeconds": 12},
        "releaseAfterFinishedSeconds": 600,
    }
    lines = []
    monkeypatch.chdir(tmp_path)
    with kc.local(spec, timeout=240, output=lambda *line: lines.append(line)) as group:
        pods = [pod.name for pod in group.status().workers[0].pods]
        restarted(0)

        inject(1, "7")
        failure = restarted(1)
        assert (failure.reason, failure.rank, failure.exit_code) == ("NonZeroExit", 1, 7)
        assert (failure.pod, failure.log_tail.splitlines()[-1]) == (pods[1], "giving up")

        inject(0, "hang")
        failure = restarted(2)
        assert (failure.reason, failure.rank) == ("Hang", 0)
        assert re.search(r"rank 0 at \S*faulty_job.py:\d+ in hang", failure.message)

        rank_one = int((tmp_path / "pid-1").read_text())
        inject(0, "await-sigterm")
        printed(0, "awaiting SIGTERM")
        send_signal("KILL", rank_one)
        restarted(3)
        printed(0, "saved a checkpoint")

        running = pids(r"sleep 98765|.*faulty_job\.py")
        assert len(running) >= 6  # for each rank a shell, the script and its child
        inject(1, "42")
        status = status_once(lambda s: s.completion_time, "the job's end")
        assert (status.phase, status.condition("Stalled").reason) == ("Failed", "FatalExitCode")
        assert status.condition("Succeeded").status == "False"
        assert [pod.name for pod in status.workers[0].pods] == pods
        wait_for(lambda: all(map(procfs.gone, running)), "the job's processes to end")


SAVING = """
import signal, time, torch
batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=2))
stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
print("training")
while not stopping:
    next(batches)
    time.sleep(0.01)
for _ in range(30):
    next(batches)
    time.sleep(0.1)
print("saved")
"""


def test_a_deleted_job_saves_in_its_stop_time_with_its_data_loader_still_working():
    spec = {
        "workers": [{"command": ["sh", "-c", 'python -c "$0"; exit $?', SAVING]}],
        "timeouts": {"teardownSeconds": 4, "stopSeconds": 120},
    }
    lines = []
    with kc.local(spec, timeout=240, output=lambda _, line: lines.append(line)):
        wait_for(lambda: "training\n" in lines, "the job to train", 150)
    assert lines[-1] == "saved\n"
