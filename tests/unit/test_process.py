"""No process of a user's command may outlive it, however it or its owner ends."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hack.waiting import wait_for
from kubecollective_worker.contracts.streams import Lines, as_stderr, unmarked
from kubecollective_worker.host import procfs, rundir
from kubecollective_worker.host.process import Process

#: Leaves a daemon in a session of its own, which ignores SIGTERM and prints its pid.
DAEMON = """(setsid sh -c 'trap "" TERM; echo $$; exec sleep 60' &); """


@pytest.fixture
def start():
    """Start a command, and return it with the reading end of its output."""
    started = []

    def start(*argv, **options):
        reading, writing = os.pipe()
        with open(writing, "wb") as output:
            process = Process(argv, {"PATH": os.defpath, "A": "b"}, output=output, **options)
        started.append((process, open(reading)))  # noqa: SIM115
        return started[-1]

    yield start
    for process, output in started:
        process.stop(0)
        output.close()


@pytest.mark.parametrize(
    ("script", "code"), [("true", 0), ("exit 7", 7), ("kill -KILL $$", 137), ("cat", 0)]
)
def test_the_exit_code_is_the_commands_own(start, script, code):
    process, _ = start("sh", "-c", script)
    assert process.wait(10) == code


def test_no_shell_sees_the_arguments(start):
    _, output = start("printf", "[%s]", "$A; `id`", "", "a b", "--help")
    assert output.read() == "[$A; `id`][][a b][--help]"


def test_the_command_gets_its_folder_and_its_environment(start, tmp_path):
    _, output = start("sh", "-c", 'echo "$A" "$(pwd -P)"', cwd=tmp_path)
    assert output.read() == f"b {tmp_path.resolve()}\n"


def test_a_missing_program_is_named_and_ends_with_127(start):
    process, output = start("no-such-program")
    message = b"cannot start 'no-such-program': No such file or directory\n"
    assert unmarked(output.buffer.read()) == message
    assert process.wait(10) == 127


def test_standard_error_is_marked_as_the_contract_says(start):
    _, output = start("sh", "-c", r"printf 'a\377\nb' >&2")
    assert output.buffer.read() == as_stderr(b"a\xff\nb")


def test_all_of_standard_error_arrives_though_the_command_ends_at_once(start):
    _, output = start("sh", "-c", "echo out; seq 100000 >&2")
    blocks = Lines(100).add(output.buffer.read())
    assert blocks[0] == (False, b"out\n")
    assert b"".join(block for stderr, block in blocks if stderr).split() == [
        b"%d" % number for number in range(1, 100_001)
    ]


def test_none_of_it_is_lost_if_the_command_ends_while_the_reader_lags(start):
    """It is more than one pipe holds and less than two, so SIGCHLD comes during a write."""
    _, output = start("sh", "-c", "seq 15000 >&2; sleep 0.2")
    time.sleep(1)
    assert unmarked(output.buffer.read()).split() == [b"%d" % n for n in range(1, 15_001)]


def test_a_daemon_that_left_its_session_ends_with_the_command(start, tmp_path):
    os.mkfifo(tmp_path / "end")
    process, output = start("sh", "-c", DAEMON + "cat end", cwd=tmp_path)
    daemon = int(output.readline())
    assert process.wait(0) is None
    (tmp_path / "end").write_text("")
    assert process.wait(10) == 0
    assert procfs.gone(daemon)


@pytest.mark.parametrize("frozen", [False, True], ids=["running", "stopped by a signal"])
def test_stopping_lets_the_command_clean_up(start, frozen):
    script = "trap 'echo saved; exit 3' TERM; echo $$; while :; do sleep 0.02 & wait; done"
    process, output = start("sh", "-c", script)
    pid = int(output.readline())
    if frozen:
        os.kill(pid, signal.SIGSTOP)
        wait_for(lambda: procfs.state(pid) == "stopped", "the command to be stopped", 10, 0.01)
    process.stop(grace=60)
    assert process.wait(0) == 3
    assert "saved\n" in output.read()


def test_a_process_that_ignores_sigterm_is_killed_after_the_grace_period(start):
    process, output = start("sh", "-c", "trap '' TERM; " + DAEMON + "exec sleep 60")
    daemon = int(output.readline())
    process.stop(grace=0.05)
    assert process.wait(0) == 137
    assert procfs.gone(daemon)


def test_the_tree_ends_when_its_owners_whole_process_group_is_killed():
    script = (
        "import os, sys; from kubecollective_worker.host.process import Process; "
        "Process(sys.argv[1:], os.environ).wait()"
    )
    argv = [sys.executable, "-c", script, "sh", "-c", DAEMON + "exec sleep 60"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=True) as owner:
        daemon = int(owner.stdout.readline())
        os.killpg(owner.pid, signal.SIGKILL)
    wait_for(lambda: procfs.gone(daemon), "the daemon to end", 10, 0.01)


#: Prints whether its helper was still there when it had saved. The signal may land inside `print`,
#: so its handler cannot call that.
TRAINER = """
import os, signal, subprocess, time
helper = subprocess.Popen(["sleep", "60"])
def save(*_):
    time.sleep(0.3)
    os.write(1, b"helper lives\\n" if helper.poll() is None else b"helper is dead\\n")
    os._exit(0)
signal.signal(signal.SIGTERM, save)
print(os.getpid(), flush=True)
time.sleep(60)
"""
WRAPPERS = {
    "no wrapper": (),
    "a shell that dies": ("sh", "-c", '"$@"; exit $?', "-"),
    "two shells that die": ("sh", "-c", """sh -c '"$@"; true' - "$@"; true""", "-"),
}


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
def test_a_scripts_helpers_get_no_signal_while_it_saves(start, wrapper):
    process, output = start(*wrapper, sys.executable, "-c", TRAINER)
    output.readline()
    process.stop(grace=60)
    assert output.read() == "helper lives\n"


def test_a_torch_script_gets_sigterm_below_a_wrapper_that_keeps_it_to_itself(
    start, tmp_path, monkeypatch
):
    monkeypatch.setenv(rundir.VARIABLE, str(tmp_path))
    process, output = start("sh", "-c", 'trap : TERM; "$@"', "-", sys.executable, "-c", TRAINER)
    rundir.process_file(int(output.readline()), "sock").touch()
    process.stop(grace=60)
    assert output.read() == "helper lives\n"


def test_the_tree_is_killed_when_its_lease_ends_and_no_sooner(start):
    process, output = start("sh", "-c", DAEMON + "exec sleep 60")
    daemon = int(output.readline())
    process.lease(time.monotonic() + 60)
    assert process.wait(0.1) is None
    process.lease(time.monotonic() + 0.05)
    assert (process.wait(10), procfs.gone(daemon)) == (137, True)


def test_pythons_shared_memory_is_freed_when_the_tree_is_killed(start):
    script = (
        "import time; from multiprocessing.shared_memory import SharedMemory; "
        "print(SharedMemory(create=True, size=8).name, flush=True); time.sleep(60)"
    )
    process, output = start(sys.executable, "-c", script)
    segment = Path("/dev/shm", output.readline().strip())
    assert segment.exists()
    process.stop(grace=0)
    wait_for(lambda: not segment.exists(), "the segment to go", 30, 0.01)
