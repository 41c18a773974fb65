"""Tunnels and files through a real port-forward, to pods on two nodes."""

import os
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kubecollective as kc
from kubecollective.client.tunnels import open_tunnel


def test_a_tunnel_carries_both_directions_at_once_and_half_closes(group):
    def start_echo_server(_):
        def serve():
            with listener, listener.accept()[0] as connection:
                subprocess.run("cat", stdin=connection, stdout=connection)

        listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=serve, daemon=True).start()
        return {"port": listener.getsockname()[1]}

    data, port = os.urandom(32 << 20), group.rank(1).run(start_echo_server)
    with (
        ThreadPoolExecutor() as pool,
        open_tunnel(group._coordinator, "", 1, "port", port) as tunnel,
    ):
        pool.submit(lambda: (tunnel.send(data), tunnel.half_close()))
        assert b"".join(iter(tunnel.receive, b"")) == data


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


def test_a_client_in_a_pod_spreads_its_folder_and_gathers_into_it(group, remote):
    def spread(_):
        Path(remote).mkdir()
        Path(remote, "same").write_text("same")
        with kc.connect() as inside:
            return inside.upload(remote).pods

    def write(ctx):
        Path(remote, f"shard-{ctx.rank}").touch()
        Path(remote, "log").write_text(str(ctx.rank))

    def gather(_):
        with kc.connect() as inside:
            files = inside.download(remote).files
        return files, {path.name: path.read_text() for path in Path(remote).iterdir()}

    assert group.rank(1).run(spread) == 2
    group.run(write)
    gathered = {"same": "same", "shard-0": "", "shard-1": "", "log": "1", "log.rank-0": "0"}
    assert group.rank(1).run(gather) == (2, gathered)


def test_a_folder_that_cannot_be_written_gets_a_remedy(group):
    with pytest.raises(kc.Error, match=r"Read-only file system\. .* working folder /home/ray"):
        group.upload(__file__, to="/kubecollective/")
