"""What the backends read from NCCL's log and torch's words, and the reservation of a GPU."""

import ast
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from hack import paths
from hack.waiting import wait_for
from kubecollective_worker import backends
from kubecollective_worker.backends import blocked_calls, error_text, interfaces, recorder
from kubecollective_worker.backends.base import GroupOptions
from kubecollective_worker.backends.nccl import Nccl
from kubecollective_worker.backends.recorder import Counts
from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.protocol import WRONG_VALUES
from kubecollective_worker.process_groups import verification
from kubecollective_worker.rank import reservation

DEBUG = ("NCCL_DEBUG", "NCCL_DEBUG_SUBSYS", "NCCL_DEBUG_FILE")
CHANNEL = "pod:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 8[0] "


@pytest.fixture
def quiet_nccl(monkeypatch):
    for name in DEBUG:
        monkeypatch.delenv(name, raising=False)
    return Nccl()


def test_the_runtime_names_nccl_only_among_the_backends():
    runtime = paths.ROOT / "worker_image/kubecollective_worker"

    def compares(source):
        comparisons = (
            node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Compare)
        )
        return any("'nccl'" in ast.unparse(node) for node in comparisons)

    assert compares('fresh = backend == "nccl"')
    found = {path.parent.name for path in runtime.rglob("*.py") if compares(path.read_text())}
    assert found <= {"backends"}


def test_the_coordinator_needs_no_torch():
    load = (
        "import sys; sys.modules['torch'] = None; import kubecollective_worker.coordinator.server"
    )
    subprocess.run([sys.executable, "-c", load], check=True)


@pytest.mark.parametrize(
    ("connections", "transports"),
    [
        (["[send] via NET/IB/3/GDRDMA", "via P2P/CUMEM/read"], {"IB"}),
        (["[receive] via NET/Socket/0", "[send] via NET/IB/0(1)/GDRDMA"], {"IB", "Socket"}),
        (["[send] via NET/AWS Libfabric/0/GDRDMA"], {"AWS Libfabric"}),
        (["via P2P/MNNVL"], {"MNNVL"}),
        (["via SHM/direct/direct", "via P2P/IPC"], set()),
    ],
)
def test_the_transport_is_what_nccl_connected_with(quiet_nccl, tmp_path, connections, transports):
    quiet_nccl.trace_connections(tmp_path / "trace")
    lines = ["pod:7:9 [0] NCCL INFO Using network Unused", *(CHANNEL + c for c in connections)]
    with open(os.environ["NCCL_DEBUG_FILE"], "w") as trace:
        trace.write("\n".join(lines))
    assert quiet_nccl.transports() == transports
    assert not any(name in os.environ for name in DEBUG)


def test_a_log_that_the_user_asked_for_stays_as_it_is_and_is_read(
    quiet_nccl, tmp_path, monkeypatch
):
    monkeypatch.setenv("NCCL_DEBUG", "info")
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(tmp_path / "own.%p"))
    quiet_nccl.trace_connections(tmp_path / "trace")
    assert [os.environ.get(name) for name in DEBUG] == ["info", None, str(tmp_path / "own.%p")]
    (tmp_path / f"own.{os.getpid()}").write_text(CHANNEL + "[send] via NET/IB/0")
    assert quiet_nccl.transports() == {"IB"}


@pytest.mark.parametrize(
    ("words", "line"),
    [
        ("Operation timed out after ", "[TC] Operation timed out after 600031 ms"),
        (
            "Aborting process on rank ",
            "Aborting process on rank 12 due to timeout - timeout watchdog",
        ),
        (
            "NCCL operation timed out",
            "torch.distributed.DistBackendError: NCCL operation timed out",
        ),
    ],
)
def test_the_timeouts_of_nccl2_are_known_by_the_words_in_torchs_library(words, line):
    import torch

    library = os.path.join(torch.__path__[0], "lib", "libtorch_cuda.so")
    assert words in line
    assert subprocess.run(["grep", "-qF", words, library]).returncode == 0
    assert error_text.is_timeout(line)


@pytest.mark.parametrize(
    "line",
    [
        "curl: (28) Operation timed out after 30001 milliseconds",
        "Aborting process on rank 0 due to error - timeout watchdog detected operation error",
    ],
)
def test_a_ranks_own_trouble_is_neither_a_timeout_nor_an_echo(line):
    assert not error_text.is_timeout(line)
    assert not error_text.is_peer_error(line)


def test_the_recorder_is_turned_on_unless_the_user_has_sized_it():
    timed, untimed = ({"TORCH_NCCL_ENABLE_TIMING": value} for value in "10")
    assert recorder.variables({}) == {"TORCH_FR_BUFFER_SIZE": "2000"} | timed
    assert recorder.variables({"TORCH_FR_BUFFER_SIZE": "0"}) == timed
    assert recorder.variables({"TORCH_FR_BUFFER_SIZE": "0", "KUBECOLLECTIVE_PROGRESS": "0"}) == {}
    assert recorder.variables({"TORCH_NCCL_TRACE_BUFFER_SIZE": "9000"} | untimed) == {}


@pytest.mark.parametrize(
    ("after", "counted"),
    [(Counts(1, 1), True), (None, False), (Counts(1, -1), False)],
    ids=["it counts", "it is off", "it sees no end"],
)
def test_a_recorder_must_count_both_the_start_and_the_end(monkeypatch, after, counted):
    backend, before = Nccl(), {"an earlier group": Counts(7, 7)}
    monkeypatch.setattr(verification, "_RECORD_SECONDS", 0.01)
    monkeypatch.setattr(backend, "counts", lambda: before | ({"new": after} if after else {}))
    assert verification.was_counted(backend, before) is counted


@pytest.fixture(params=["gloo", "ray"])
def lone_group(request, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    options = GroupOptions("lone", dist.HashStore(), 0, 1, None, timedelta(seconds=30))
    group = backends.named(request.param).create_group(options, lambda _: None)
    yield group
    group.shutdown()


@pytest.mark.parametrize(
    ("aborted", "reason"), [("", WRONG_VALUES), ("it timed out", "VerificationFailed")]
)
def test_one_wrong_sum_among_the_repeats_is_found_unless_nccl_had_aborted_it(
    lone_group, monkeypatch, aborted, reason
):
    def all_reduce(values, group):
        values[3] = next(results)

    results = iter([1, float("nan"), 1, 1, 1])
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    if aborted:
        monkeypatch.setattr(backends.named("nccl"), "error", lambda _: aborted)
    with pytest.raises(FormationError, match=aborted or "gave nan at index 3, not 1.0") as raised:
        verification.all_reduce_seconds(lone_group, torch.device("cpu"), 64)
    assert raised.value.reason == reason


def test_each_backend_is_given_exactly_the_interface_of_the_ranks_address():
    assert interfaces.interface_variables("127.0.0.1") == {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "=lo",
    }


def test_a_link_gets_the_gpu_only_between_calls_or_while_one_waits_for_it(monkeypatch):
    monkeypatch.setattr(reservation, "RESERVE_TIMEOUT_SECONDS", 0.01)
    drained, gpu = threading.Event(), reservation.Reservation(lambda: drained.set())
    gpu.begin_work()
    assert not gpu.reserve("weights", 1)
    gpu.release("weights", 1)
    with gpu.paused():
        assert drained.is_set()
        assert gpu.reserve("weights", 2)
        assert not gpu.reserve("rewards", 3)
        gpu.release("weights", 2)
    gpu.end_work()

    assert gpu.reserve("weights", 4)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(gpu.begin_work)
        gpu.release("weights", 2)  # late, and about an epoch that is over
        assert gpu.reserve("weights", 4)
        assert not call.done()
        gpu.release("weights", 4)
        call.result(10)
    assert not gpu.reserve("weights", 5)


def test_a_blocked_call_keeps_its_number_and_the_next_has_another(monkeypatch):
    def connect(rank):
        options = GroupOptions("pair", store, rank, 2, None, timedelta(seconds=60))
        return backends.named("gloo").create_group(options, lambda abort: None)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, numbers = dist.HashStore(), set()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(connect, range(2))
        for _ in range(2):
            blocked = pool.submit(dist.all_reduce, torch.ones(1), group=first)
            (call,) = wait_for(lambda: list(blocked_calls.current()), "the call", interval=0.01)
            seen_again, on_nccl = list(blocked_calls.current()), Nccl().pending()
            dist.all_reduce(torch.ones(1), group=second)
            blocked.result()
            assert (call[0], seen_again, on_nccl) == (first, [call], {})
            numbers.add(call[1])
    assert (len(numbers), list(blocked_calls.current())) == (2, [])
