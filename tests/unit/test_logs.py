import random

import pytest

from kubecollective_worker.contracts.protocol import MAX_LOG_TAIL
from kubecollective_worker.contracts.streams import as_stderr, unmarked
from kubecollective_worker.host.logs import RETAINED_BYTES, Log


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rank.log"


@pytest.fixture
def log(path):
    log = Log(path, "> ")
    yield log
    log.unlink()
    log.close()
    assert not path.exists()


@pytest.fixture
def write(path):
    with path.open("ab", buffering=0) as file:
        yield file.write


def read(log, final=False):
    return b"".join(block for _, block in log.new_lines(final))


def test_half_a_line_waits_for_its_end_unless_the_process_has_ended(log, write):
    write(b"one\ntw")
    assert (read(log), read(log)) == (b"> one\n", b"")
    write(b"o\nunfinished")
    assert read(log, final=True) == b"> two\n> unfinished\n"


def test_each_state_of_a_progress_bar_is_a_line_with_the_ranks_prefix(log, write):
    write(b"10%\r20%\rdone\r\n")
    assert read(log) == b"> 10%\n> 20%\n> done\n"


def test_a_line_that_never_ends_is_not_held_back_for_ever(log, write):
    write(b"x" * 100_000)
    assert read(log) == b"> " + b"x" * 100_000 + b"\n"


def test_no_byte_is_lost_or_repeated_however_the_writes_are_split(log, write):
    rng = random.Random(0)
    lines = [bytes(rng.choices(b"ab \0\xff", k=rng.randrange(50))) for _ in range(500)]
    data, copied = b"\n".join(lines) + b"\n", b""
    while data:
        data = data[write(data[: rng.randint(1, 200)]) :]
        copied += read(log)
    assert copied == b"".join(b"> " + line + b"\n" for line in lines)


def test_the_tail_is_text_even_if_the_output_is_not(log, write):
    write("é".encode() * MAX_LOG_TAIL + b"\xffend\n")
    assert log.tail().endswith("é\ufffdend\n")
    assert len(log.tail()) <= MAX_LOG_TAIL


def test_a_calls_output_is_read_from_where_the_call_began(log, write):
    write(b"earlier|this call")
    printed = log.read(origin=8, offset=5)
    assert (printed.offset, printed.data) == (5, b"call")


def test_the_disk_space_of_copied_output_is_freed_and_its_end_can_still_be_read(log, write, path):
    block = (b"x" * 1023 + b"\n") * (RETAINED_BYTES // 1024)
    for _ in range(8):
        write(block)
        assert sum(map(len, iter(lambda: read(log), b""))) > RETAINED_BYTES
    assert path.stat().st_blocks * 512 < 4 * RETAINED_BYTES
    printed = log.read(origin=0)
    assert (printed.offset, printed.data) == (7 * RETAINED_BYTES, block)


def test_a_tqdm_update_is_a_line_at_once_and_only_once(log, write):
    seen = []
    for update in (b"\r 10%", b"\r 20%", b"\r100%", b"\n", b"next\r", b"\n", b"\n"):
        write(as_stderr(update))
        seen.append(read(log))
    assert seen == [b">  10%\n", b">  20%\n", b"> 100%\n", b"", b"> next\n", b"", b"> \n"]


def test_a_line_printed_beside_a_progress_bar_stays_whole_and_on_its_own_stream(log, write):
    write(b"loss " + as_stderr(b"\r 10%") + b"0.5\n" + as_stderr(b"\nError\n"))
    assert log.new_lines() == [(False, b"> loss 0.5\n"), (True, b">  10%\n> Error\n")]


def test_the_two_streams_stay_apart_however_the_writes_are_split(log, write):
    rng, written, data = random.Random(0), {False: b"", True: b""}, b""
    for _ in range(2000):
        stderr, piece = rng.random() < 0.5, bytes(rng.choices(b"ab\n", k=rng.randrange(9)))
        written[stderr] += piece
        data += as_stderr(piece) if stderr else piece
    assert len(unmarked(data)) == sum(map(len, written.values()))
    copied = {False: b"", True: b""}
    while data:
        data = data[write(data[: rng.randint(1, 12)]) :]
        for stderr, block in log.new_lines(final=not data):
            copied[stderr] += block
    for stderr, text in written.items():
        assert copied[stderr] == b"".join(b"> " + line + b"\n" for line in text.splitlines())


def test_bytes_that_are_no_text_do_not_move_a_line_off_standard_error(log, write):
    write(as_stderr(b"a\xffb\xfec\n"))
    assert log.new_lines() == [(True, b"> a\xfdb\xfdc\n")]
    assert log.tail() == "a\ufffdb\ufffdc\n"
