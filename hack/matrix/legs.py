"""The legs of the matrix: what each installs, and which tests it runs."""

from dataclasses import dataclass

OLDEST_PYTHON = "3.10.22"
#: An image with this Python must be refused by name.
REFUSED_PYTHON = "3.8.20"
#: Clients with these call a group that has the Python of `.local/venv`.
CLIENT_PYTHONS = (OLDEST_PYTHON, "3.12.15", "3.13", "3.14")

#: Tools that people have in the same environment as the client, and the module of each.
NEIGHBOURS = {
    "kfp": ("kfp==2.18.2", "kfp"),
    "skypilot": ("skypilot[kubernetes]==0.14.3", "sky"),
    "kubeflow": ("kubeflow==0.5.0", "kubeflow.trainer"),
    "dagster": ("dagster-k8s==0.29.27", "dagster_k8s"),
}


@dataclass(frozen=True)
class Leg:
    name: str
    #: Arguments of pytest, run without a network.
    tests: tuple[str, ...]
    #: From conda-forge. None is the Python of `.local/venv`, which the cluster's images have too.
    python: str | None = None
    #: Whether it has the `worker` extra, and so Ray and torch.
    worker: bool = False
    #: Whether each of our own dependencies is at its floor. All else is the newest that fits.
    lowest: bool = False
    beside: tuple[str, ...] = ()


def _unit(*names: str) -> tuple[str, ...]:
    return tuple(f"tests/unit/test_{name}.py" for name in names)


_CLIENT = (
    "tests/matrix/installed/test_client.py",
    "tests/unit/client",
    *_unit("api", "function_source", "notebook_output", "own_code", "plugin_output"),
    # These two need Ray.
    "--deselect=tests/unit/test_plugin_output.py::test_every_exported_name_exists",
    "--deselect=tests/unit/test_own_code.py::test_rays_cloudpickle",
)
_CORE = (
    "tests/matrix/installed",
    "tests/unit/client",
    "tests/unit/coordinator",
    "tests/unit/snapshots",
    "tests/unit/training",
    *_unit("agent", "api", "backends", "call_routes", "capture", "diagnosis", "exit_fault", "heap"),
    *_unit("interrupts", "job_exit", "local_spec", "logs", "multi_role", "own_code", "pairing"),
    *_unit("plugin_output", "pod_log", "process", "rank_environment", "rank_links", "ray_backend"),
    *_unit("released_names", "sequencer", "stack", "upload", "value_exchange", "versions"),
    *_unit("environment", "files", "function_source", "on_formed", "remote_pdb", "weights"),
    "tests/local/shared_group/test_calls.py",
    "tests/local/shared_group/test_exec_and_forward.py",
    "tests/local/shared_group/test_files.py",
    "tests/local/shared_group/test_other_python.py",
    "tests/local/shared_group/test_plugin.py",
    "tests/local/shared_group/test_runs.py",
    "tests/local/shared_group/test_typos.py",
    "tests/local/test_jobs.py",
    "tests/local/test_launchers.py",
    "tests/local/test_recovery.py",
    "tests/local/test_snapshots.py::test_a_job_is_the_same_bit_for_bit_after_ranks_and_pods_are_killed",
    "tests/runtime/ray_backend/test_between_pods.py",  # It relies on how Gloo closes connections.
    "tests/runtime/test_pairing.py",
    "-m=not slow",
    "--deselect=tests/local/shared_group/test_calls.py::test_eight_callers",  # 10,000 calls
    # This reads the messages of nccl2 from torch's library, which has them from 2.15.
    "--deselect=tests/unit/test_backends.py::test_the_timeouts_of_nccl2",
)
_RESTORING = "--deselect=tests/unit/snapshots/test_restoring.py"
#: docs/compatibility.md states these limits of the oldest torch.
_NOT_ON_OLDEST_TORCH = (
    "--deselect=tests/unit/test_pairing.py::test_a_backward_pass_keeps",
    # Its FSDP2 on Gloo adds gradients up, so they depend on the world size.
    f"{_RESTORING}::test_training_goes_on_within_rounding_at_any_size[fsdp]",
)


ALL = (
    Leg("oldest", (*_CORE, *_NOT_ON_OLDEST_TORCH), OLDEST_PYTHON, worker=True, lowest=True),
    Leg("between", _CORE, "3.12.15", worker=True, beside=("ray==2.56.0", "torch==2.12.0")),
    Leg("lowest", _CLIENT, lowest=True),
    *(Leg(name, _CLIENT, beside=(pin,)) for name, (pin, _) in NEIGHBOURS.items()),
    Leg("together", _CLIENT, beside=tuple(pin for pin, _ in NEIGHBOURS.values())),
)
BY_NAME = {leg.name: leg for leg in ALL}
#: The legs that are only a client.
CLIENTS = tuple(leg for leg in ALL if not leg.worker)
