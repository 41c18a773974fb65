"""Stores on loopback: their bound, their checks, and whom they answer."""

import asyncio
import os
import random
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from hack.waiting import wait_for
from kubecollective_worker.agent.snapshots import PodSnapshots
from kubecollective_worker.contracts.snapshots import (
    NO_SNAPSHOT,
    Manifest,
    PartId,
    SnapshotId,
    Stop,
    StoreError,
    StoreSettings,
)
from kubecollective_worker.host import loop_notes, rundir
from kubecollective_worker.snapshot_store.client import FAILURES, StoreClient, answer
from kubecollective_worker.snapshot_store.memory import Memory
from kubecollective_worker.snapshot_store.server import Store

SIZE = 1 << 16
SETTINGS = StoreSettings("secret", 5, 5, 2 * SIZE, copies=2, world_size=1, least_pods=1)
DATA = random.Random(0).randbytes(SIZE)
MANIFEST = Manifest(7, 1, [(0, SIZE)], ["item"], [zlib.crc32(DATA)])


def part(serial, epoch=5, key="state", rank=0):
    return PartId(key, SnapshotId(epoch, serial), rank)


@pytest.fixture(autouse=True)
def run_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setenv(rundir.VARIABLE, str(tmp_path_factory.mktemp("run")))


@pytest.fixture
def peer():
    store = Store("127.0.0.1")
    store.configure(SETTINGS)
    return store


def client(store, secret="secret"):
    return StoreClient(store.address, secret)


def put(store, new, data=DATA, keep=NO_SNAPSHOT):
    with client(store).request("put", new, SIZE, MANIFEST, keep) as connection:
        assert answer(connection)
        connection.socket.sendall(data)
        if len(data) == SIZE:
            answer(connection)


def whole(store):
    return [held.part for held in client(store).list("state").whole]


def test_a_part_is_copied_and_checked_before_it_is_said_to_be_sealed(peer):
    own = Store("127.0.0.1")
    own.configure(replace(SETTINGS, targets=(peer.address,)))
    with open(StoreClient().reserve(part(1), SIZE, NO_SNAPSHOT), "wb", 0) as file:
        os.pwrite(file.fileno(), DATA, 0)
    assert whole(own) == []
    assert StoreClient().seal(part(1), MANIFEST._replace(checksums=[]), NO_SNAPSHOT, False) == ""
    assert client(peer).check(part(1)).checksums == MANIFEST.checksums


def test_a_copy_that_is_cut_short_or_damaged_leaves_the_one_before(peer):
    put(peer, part(1))
    put(peer, part(2), DATA[:-1], keep=part(1).snapshot)
    with pytest.raises(StoreError, match="checksum"):
        put(peer, part(3), bytes([DATA[0] ^ 1]) + DATA[1:], keep=part(1).snapshot)
    assert whole(peer) == [part(1)] and client(peer).check(part(1)).step == 7


def test_a_sender_that_has_gone_silent_does_not_hold_its_buffer(peer):
    put(peer, part(1))
    with client(peer).request("put", part(2), SIZE, MANIFEST, part(1).snapshot) as silent:
        assert answer(silent)
        put(peer, part(3), keep=part(1).snapshot)
    assert whole(peer) == [part(1), part(3)] and peer.memory.used == 2 * SIZE


def test_an_earlier_epoch_or_snapshot_displaces_nothing(peer):
    put(peer, part(2))
    with pytest.raises(StoreError, match="epoch 4 is over"):
        put(peer, part(9, epoch=4))
    with pytest.raises(StoreError, match="epoch 4 is over"):
        client(peer).prune("state", NO_SNAPSHOT, 4)
    with pytest.raises(StoreError, match="a later snapshot has begun"):
        put(peer, part(1))
    assert whole(peer) == [part(2)]


def test_only_stores_of_the_same_run_are_answered_and_a_new_run_has_nothing(peer):
    put(peer, part(1))
    with pytest.raises(FAILURES):
        client(peer, "another run's").list("state")
    with pytest.raises(StoreError, match="takes no request 'settings'"):
        client(peer).settings()
    peer.configure(replace(SETTINGS, secret="new"))
    assert client(peer, "new").list("state").whole == []
    wait_for(lambda: peer.memory.clear() or peer.memory.used == 0, "the memory to be free")


def test_room_is_made_from_other_states_and_then_from_what_was_restored():
    memory, restored = Memory(), part(1, epoch=4)
    memory.limit = 3 * SIZE
    for each in (restored, part(1, key="other"), *(part(2, rank=rank) for rank in (0, 1))):
        memory.reserve(each, SIZE, restored.snapshot)
    assert [each.id for each in memory.parts()] == [restored, part(2), part(2, rank=1)]
    memory.reserve(part(2, rank=2), SIZE, restored.snapshot)
    with pytest.raises(StoreError, match="would hold 256 KiB"):
        memory.reserve(part(2, rank=3), SIZE, restored.snapshot)
    assert [each.id.rank for each in memory.parts()] == [0, 1, 2]


def test_the_kernel_never_counts_more_than_the_bound_whatever_is_asked():
    memory, chance, buffers, refused = Memory(), random.Random(0), [], 0
    memory.limit = 5 * SIZE
    for serial in range(1, 200):
        new = part(serial // 3, key=chance.choice("ab"), rank=serial % 3)
        try:
            memory.reserve(new, chance.randint(1, 3) * SIZE, SnapshotId(5, serial // 3 - 1))
            buffers.append(os.dup(memory.parts()[-1].buffer.descriptor))  # as a rank keeps it
        except StoreError:
            refused += 1
        blocks = {stat.st_ino: stat.st_blocks for stat in map(os.fstat, buffers)}
        assert 512 * sum(blocks.values()) == memory.used <= memory.limit
    assert 0 < refused < 100
    for descriptor in buffers:
        os.close(descriptor)


def test_a_pod_that_leaves_hands_what_no_successor_has_to_those_with_room(peer):
    full, leaving, other = (Store("127.0.0.1") for _ in range(3))
    full.configure(replace(SETTINGS, memory=0))
    leaving.configure(replace(SETTINGS, successors=(peer.address,)))
    other.configure(SETTINGS)

    async def leave():
        pod, settings = PodSnapshots("127.0.0.1"), replace(SETTINGS, memory=3 * SIZE)
        await pod.configure(settings)
        for store, ranks in ((pod.store, (0, 1, 2)), (other, (1,)), (leaving, (0,))):
            for rank in ranks:
                put(store, part(1, rank=rank))
        shutdown = asyncio.create_task(pod.before_shutdown())
        await asyncio.sleep(0.1)
        successors = tuple(store.address for store in (full, leaving, peer, other))
        pod.configure(replace(settings, successors=successors))
        await shutdown

    asyncio.run(leave())
    assert sorted(whole(peer) + whole(other)) == [part(1, rank=rank) for rank in range(3)]


def test_a_copy_to_a_silent_store_ends_when_that_is_no_target_any_more(peer, monkeypatch):
    own, arrived, released = Store("127.0.0.1"), threading.Event(), threading.Event()
    own.configure(replace(SETTINGS, targets=(peer.address,)))
    monkeypatch.setitem(peer._for_pods, "put", lambda *_: (arrived.set(), released.wait()))
    os.close(StoreClient().reserve(part(1), SIZE, NO_SNAPSHOT))
    with ThreadPoolExecutor() as pool:
        sealing = pool.submit(StoreClient().seal, part(1), MANIFEST, NO_SNAPSHOT, False)
        assert arrived.wait(30)
        own.configure(SETTINGS)
        assert "has not taken its copy" in sealing.result(30)
    released.set()


@pytest.mark.parametrize(
    ("stop", "can_save", "waited", "delayed", "asked"),
    [
        (Stop.SNAPSHOT, False, 0, True, True),
        (Stop.SNAPSHOT, False, 14, False, False),
        (Stop.CHECKPOINT, False, 0, False, False),
        (Stop.CHECKPOINT, True, 0, True, True),
        (Stop.TOO_LATE, True, 0, False, False),
        (None, True, 0, True, False),
        (None, True, 3, True, True),
        (None, False, 3, False, False),
    ],
)
def test_sigterm_waits_only_for_a_loop_that_can_save(stop, can_save, waited, delayed, asked):
    async def stopping():
        pod = PodSnapshots("127.0.0.1")
        await pod.configure(replace(SETTINGS, stop=stop))
        loop_notes.begin(3, can_save)
        assert pod.delays_sigterm([3], waited, 15) == delayed
        assert loop_notes.is_asked_to_stop(3) == asked
        loop_notes.end(3)
        assert not pod.delays_sigterm([3], waited, 15)

    asyncio.run(stopping())
