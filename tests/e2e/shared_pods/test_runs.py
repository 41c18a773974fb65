"""A detached run and `--pull`, through the API server. tests/local has the details."""

import contextlib
import json

from hack.waiting import wait_for
from tests.plugin_processes import Plugin


def test_a_detached_run_is_followed_and_recorded_and_its_files_are_pulled(
    home, first_wait, tmp_path
):
    with contextlib.closing(Plugin(["kubectl", "collective", "-n", home], tmp_path)) as plugin:
        script = 'mkdir out; echo "$RANK" > out/$RANK; echo up; sleep 600'
        plugin("run", "tally", "--detach", "--", "sh", "-c", script)
        follower = plugin.start("logs", "tally", "-f")
        assert {follower.stdout.readline() for _ in range(2)} == {"[rank 0] up\n", "[rank 1] up\n"}
        plugin("stop", "tally")
        assert follower.wait(60) == 1 and "was stopped after" in follower.stderr.read()

        def stored_state():
            return json.loads(plugin("status", "tally", "-o", "json"))["runs"][0]["state"]

        wait_for(lambda: stored_state() == "Stopped", "the status to say so")
        plugin("run", "tally", "--pull=out", "--", "true")
    assert {path.name: path.read_text() for path in tmp_path.glob("out/*")} == {
        "0": "0\n",
        "1": "1\n",
    }
