"""Tunnels and files through a real port-forward, to pods on two nodes."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kubecollective as kc
from kubecollective.client.tunnels import open_tunnel


def test_a_tunnel_carries_both_directions_at_once_and_half_closes(group):
    data = os.urandom(32 << 20)
    with ThreadPoolExecutor() as pool, open_tunnel(group._coordinator, "", 1, "echo", {}) as tunnel:
        pool.submit(lambda: (tunnel.send(data), tunnel.half_close()))
        assert b"".join(iter(tunnel.receive, b"")) == data
    assert tunnel.reply["rank"] == 1


@pytest.fixture
def remote(group):
    """A relative path in the pods."""
    yield "copied"
    group.run(lambda _: shutil.rmtree("copied", ignore_errors=True))


def test_an_upload_reaches_every_pod_and_a_download_merges_them(group, remote, tmp_path, capsys):
    def write(ctx):
        Path(remote, f"shard-{ctx.rank}").touch()
        if ctx.local_rank == 0:
            Path(remote, "log.txt").write_text(str(ctx.rank))
        return len(Path(remote, "same").read_bytes()), ctx.rank - ctx.local_rank

    (tmp_path / "same").write_bytes(data := os.urandom(3 << 20))
    assert group.upload(tmp_path, to=remote).pods == 2
    sizes, first_ranks = zip(*group.run(write), strict=True)
    assert set(sizes) == {len(data)}

    got = group.download(remote, to=tmp_path / "out")
    second = first_ranks[-1]
    assert {path.name: path.read_bytes() for path in Path(got.path).iterdir()} == {
        **{f"shard-{rank}": b"" for rank in range(len(sizes))},
        "same": data,
        "log.txt": b"0",
        f"log.rank-{second}.txt": b"%d" % second,
    }
    assert f"named for their rank: log.rank-{second}.txt" in capsys.readouterr().err


def test_a_folder_that_cannot_be_written_gets_a_remedy(group):
    with pytest.raises(kc.Error, match=r"Read-only file system\. Copy to a path on a writable"):
        group.upload(__file__, to="/kubecollective/")
