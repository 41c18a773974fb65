"""The first process of every container: checks the image, then starts Ray or the coordinator.

It is run by its path, because only it can add the runtime to the image's own PYTHONPATH. On
SIGTERM it keeps Ray alive until the pod's agent, or the coordinator, has stopped what it runs.
"""

from __future__ import annotations

import importlib.util
import json
import os
import runpy
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

ROOT = str(Path(__file__).absolute().parents[2])

_REQUIRED_MODULES = {
    "head": ["ray", "aiohttp"],
    "coordinator": ["ray", "aiohttp"],
    "worker": ["ray", "torch"],
    "cpu": ["ray"],
}
_MISSING_MODULE_ERRORS = {
    "ray": "NoRay: the image has no Ray. Install `ray[default]` in it.",
    "aiohttp": "NoRay: the image has only a minimal Ray. Install `ray[default]` in it.",
    "torch": "NoTorch: the image has no torch. Install `torch` in it.",
}

#: A pod's template may set these otherwise.
_RAY_DEFAULTS = {
    # Ray would kill a dead actor's children, but not theirs, and among them the processes that
    # clean up after it. `host/orphans.py` does this instead.
    "RAY_kill_child_processes_on_worker_exit": "0",
    "RAY_process_group_cleanup_enabled": "0",
    # The head would remember 100,000 tasks, and as many dead actors.
    "RAY_task_events_max_num_task_in_gcs": "1000",
    "RAY_maximum_gcs_destroyed_actor_cached_count": "1000",
}


def fail(message: str) -> NoReturn:
    """Exit with `message`. Kubernetes copies the end of the log into the pod's status."""
    print(message, file=sys.stderr)
    sys.exit(os.EX_CONFIG)


def check_image(kind: str) -> None:
    """Exit with an error if the image lacks something that this kind of container needs."""
    from kubecollective_worker.contracts import versions

    if too_old := versions.refusal(_REQUIRED_MODULES[kind]):
        fail(too_old)
    for module in _REQUIRED_MODULES[kind]:
        if importlib.util.find_spec(module) is None:
            fail(_MISSING_MODULE_ERRORS[module])
    if kind != "coordinator" and not shutil.which("ray"):
        fail("NoRay: the `ray` command is not on the image's PATH.")
    if kind != "coordinator" and not shutil.which("bash"):
        fail("NoBash: the image has no `bash`, with which KubeRay starts Ray. Install it.")


def prepare_environment() -> None:
    """Complete the container's environment, for Ray and for the ranks."""
    from kubecollective_worker.contracts.protocol import SAVED_BASH_ENV
    from kubecollective_worker.host import allotment, rdma, rundir

    if SAVED_BASH_ENV in os.environ:
        os.environ["BASH_ENV"] = os.environ.pop(SAVED_BASH_ENV)
    if not (os.environ.get("TMPDIR") or os.access("/tmp", os.W_OK)):  # as with a read-only root
        (scratch := rundir.path().with_name("tmp")).mkdir(exist_ok=True)
        os.environ["TMPDIR"] = str(scratch)
    if gpus := int(os.environ.get("KUBECOLLECTIVE_GPUS", "0")):
        try:
            os.environ.update(allotment.variables(os.environ, gpus))
        except allotment.UnknownGpus as error:
            fail(f"UnknownGpus: {error}")
    rdma.raise_locked_memory_limit()


def enter_submitted_code() -> None:
    """If the group has submitted code, make that the working folder of all that Ray starts."""
    from kubecollective_worker.contracts.submitted_code import VARIABLE
    from kubecollective_worker.host import rundir

    if parts := os.environ.pop(VARIABLE, None):
        from kubecollective_worker.pod import submitted_code

        folder = rundir.submitted_code()
        try:
            submitted_code.unpack(Path(parts), folder)
        except submitted_code.BadArchive as error:
            fail(f"The Secrets in spec.code cannot be unpacked: {error}. Submit the job again.")
        os.chdir(folder)
        os.environ["PWD"] = str(folder)


def run_ray() -> NoReturn:
    """Run KubeRay's `ray start` command, until it ends or SIGTERM arrives."""
    from kubecollective_worker.contracts.protocol import POD_STARTED_LABEL, POD_UID_LABEL
    from kubecollective_worker.host import bash_env, orphans, package_folders, rundir

    os.environ["KUBECOLLECTIVE_POD_LOG"] = f"/proc/{os.getpid()}/fd/1"
    os.environ["KUBECOLLECTIVE_POD_STDERR"] = f"/proc/{os.getpid()}/fd/2"
    rundir.forget_last_container()
    rundir.save_container_environment(os.environ)
    labels = {
        POD_UID_LABEL: os.environ["KUBECOLLECTIVE_POD_UID"],
        POD_STARTED_LABEL: str(time.time_ns()),
    }

    def on_sigterm(*_: object) -> NoReturn:
        rundir.draining().touch()
        rundir.wait_until_shutdown_allowed()
        # After an exit with 0, the kubelet calls an evicted pod Succeeded and drops its reason.
        sys.exit(128 + signal.SIGTERM)

    environment = {**_RAY_DEFAULTS, **os.environ, **bash_env.exported(os.environ)}
    environment["PYTHONPATH"] = _with_runtime(environment["PYTHONPATH"])
    environment |= package_folders.for_ray(environment)
    # KubeRay writes this command for a shell. No user's text is in it.
    reaper = orphans.start_reaper(
        f"ulimit -n hard; exec {os.environ['KUBERAY_GEN_RAY_START_CMD']}",
        {**environment, "RAY_OVERRIDE_LABELS": json.dumps(labels)},
    )
    signal.signal(signal.SIGTERM, on_sigterm)
    while os.wait()[0] != reaper:  # As PID 1, this also reaps what `kubectl exec` leaves.
        pass
    sys.exit("Ray stopped.")


def _with_runtime(python_path: str) -> str:
    return (
        python_path
        if ROOT in python_path.split(":")
        else ":".join(filter(None, [ROOT, python_path]))
    )


def main(kind: str) -> None:
    sys.path[0] = ROOT
    os.environ["PYTHONPATH"] = _with_runtime(os.environ.get("PYTHONPATH", ""))
    check_image(kind)
    prepare_environment()
    if kind == "coordinator":
        runpy.run_module("kubecollective_worker.coordinator", run_name="__main__")
    else:
        enter_submitted_code()
        run_ray()


if __name__ == "__main__":
    main(sys.argv[1])
