import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from hack import paths

pytestmark = pytest.mark.usefixtures("root_on_linux")

ISOLATED = (sys.executable, "-m", "hack.isolated")
UNPRIVILEGED = ("unshare", "--map-user=1000", "--map-group=1000")
#: Adds a link whose two ends are both inside the fresh namespace.
WITH_ROUTE = (
    *("sh", "-c"),
    """ip link add near type veth peer name far && ip link set far up && ip link set near up &&
    ip address add 10.200.0.1/24 dev near && exec "$@" """,
    "-",
)


def isolated(*command):
    argv = [*ISOLATED, *command]
    return subprocess.run(argv, cwd=paths.ROOT, capture_output=True, text=True, timeout=60)


def test_a_command_has_loopback_and_no_route_and_ray_is_told_to_stay_there():
    script = """
import json, os, socket
from hack.isolated import routed_interfaces
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(server.getsockname()).close()
print(json.dumps([
    sorted(routed_interfaces()),
    os.path.exists(os.path.expanduser("~/ray_bootstrap_config.yaml")),
    os.environ["RAY_USAGE_STATS_ENABLED"],
]))
"""
    assert json.loads(isolated("python", "-c", script).stdout) == [[], True, "0"]


def test_a_command_has_shared_memory_of_its_own():
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as ours:
        theirs = f"{ours.name}-theirs"
        listed = isolated("sh", "-c", 'touch "$1" && ls -d /dev/shm/*', "-", theirs)
    assert listed.stdout.split() == [theirs]
    assert not Path(theirs).exists()


def test_a_user_without_root_is_isolated_too():
    script = "import os, hack.isolated as it; print(os.getuid(), it.routed_interfaces())"
    as_user = (*UNPRIVILEGED, *ISOLATED, "python", "-c", script)
    assert isolated(*WITH_ROUTE, *as_user).stdout == "1000 set()\n"


def test_where_user_namespaces_are_forbidden_the_command_is_not_run_and_the_cause_is_named():
    # This limit belongs to the new user namespace. The one that it allows is UNPRIVILEGED's.
    forbid = 'echo 1 >/proc/sys/user/max_user_namespaces && exec "$@"'
    limited = ("unshare", "--map-root-user", "sh", "-c", forbid, "-")
    refused = isolated(*WITH_ROUTE, *limited, *UNPRIVILEGED, *ISOLATED, "echo", "ran")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "takes a user namespace, which this host forbids. Run this as root" in refused.stderr


def test_the_exit_status_is_the_commands_own():
    assert isolated("python", "-c", "raise SystemExit(7)").returncode == 7


def test_a_missing_program_is_named():
    assert isolated("no-such-program").stderr.startswith("Cannot run no-such-program")


def test_the_runtime_tests_refuse_to_run_with_a_route(tmp_path):
    (tmp_path / "conftest.py").write_text((paths.ROOT / "tests/conftest.py").read_text())
    (tmp_path / "runtime").mkdir()
    (tmp_path / "runtime/test_any.py").write_text("def test_any(): pass\n")
    tests = ("python", "-m", "pytest", "-q", "-p", "no:pytest-kind", str(tmp_path))
    assert "1 passed" in isolated(*tests).stdout
    refused = isolated(*WITH_ROUTE, *tests)
    assert refused.returncode == 1
    assert "python -m hack.isolated pytest tests/runtime" in refused.stdout


def test_ctrl_c_reaches_a_tests_child_when_the_suite_runs_in_the_background(tmp_path):
    (tmp_path / "test_any.py").write_text(
        "import subprocess\n"
        "def test_any(): assert subprocess.call(['sh', '-c', 'kill -INT $$']) == -2\n"
    )
    in_background = ("sh", "-c", '"$@" & wait', "-")
    tests = ("python", "-m", "pytest", "-q", "-p", "no:pytest-kind", str(tmp_path))
    assert "1 failed" in isolated(*in_background, *tests).stdout
    (tmp_path / "conftest.py").write_text((paths.ROOT / "tests/conftest.py").read_text())
    assert "1 passed" in isolated(*in_background, *tests).stdout
