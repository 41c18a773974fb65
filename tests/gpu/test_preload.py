"""A job on NCCL restarts from processes that have waited with torch imported, and off the GPU."""

import re

from hack import paths
from hack.waiting import wait_for
from tests.local_groups import gpu_users, preloaded, processes, start_on_nccl

SCRIPT = str(paths.ROOT / "tests" / "preloaded_job.py")


def test_each_restart_uses_the_waiting_processes_and_the_end_frees_them(
    rehearsal, tmp_path, monkeypatch
):
    def ranks(restart, early):
        def pids():
            pattern = rf"restart {restart} in process (\d+), preloaded: {early}"
            return len(found := set(map(int, re.findall(pattern, "".join(lines))))) == 2 and found

        return wait_for(pids, f"the first step after restart {restart}", 180)

    role = {"replicas": 2, "gpu": {"count": 1}, "command": ["python", SCRIPT, "nccl"]}
    spec = {"workers": [role | {"preload": True}], "releaseAfterFinishedSeconds": 600}
    lines = []
    monkeypatch.chdir(tmp_path)
    options = {"host_per_rank": True, "output": lambda _, line: lines.append(line)}
    with start_on_nccl(spec, rehearsal, **options) as group:
        running = ranks(0, False)
        for restart in (1, 2):
            waiting = preloaded(group.folder, SCRIPT, 2, running)
            assert gpu_users(group.folder) == running
            (tmp_path / "kill").touch()
            running = ranks(restart, True)
            assert running == waiting
        preloaded(group.folder, SCRIPT, 2, running)
        (tmp_path / "finish").touch()
        status = group.wait("Succeeded")
        wait_for(lambda: SCRIPT not in str(processes(group.folder)), "the waiting processes' end")
    assert [(each.reason, each.rank) for each in status.failures] == [("RankDied", 1)] * 2
    assert all(attempt.to_step for attempt in status.history.attempts)
    assert "".join(lines).count("modules were preloaded\n") == 4, lines
