import random

import pytest

from kubecollective_worker.contracts.protocol import MAX_LOG_TAIL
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


def test_half_a_line_waits_for_its_end_unless_the_process_has_ended(log, write):
    write(b"one\ntw")
    assert (log.new_lines(), log.new_lines()) == (b"> one\n", b"")
    write(b"o\nunfinished")
    assert log.new_lines(final=True) == b"> two\n> unfinished\n"


def test_each_state_of_a_progress_bar_is_a_line_with_the_ranks_prefix(log, write):
    write(b"10%\r20%\rdone\r\n")
    assert log.new_lines() == b"> 10%\n> 20%\n> done\n"


def test_a_line_that_never_ends_is_not_held_back_for_ever(log, write):
    write(b"x" * 100_000)
    assert log.new_lines() == b"> " + b"x" * 100_000 + b"\n"


def test_no_byte_is_lost_or_repeated_however_the_writes_are_split(log, write):
    rng = random.Random(0)
    lines = [bytes(rng.choices(b"ab \0\xff", k=rng.randrange(50))) for _ in range(500)]
    data, copied = b"\n".join(lines) + b"\n", b""
    while data:
        data = data[write(data[: rng.randint(1, 200)]) :]
        copied += log.new_lines()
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
        assert sum(map(len, iter(log.new_lines, b""))) > RETAINED_BYTES
    assert path.stat().st_blocks * 512 < 4 * RETAINED_BYTES
    printed = log.read(origin=0)
    assert (printed.offset, printed.data) == (7 * RETAINED_BYTES, block)
