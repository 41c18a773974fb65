"""The cluster that tests/apiserver and tests/e2e share, and the rules about skipping and Ray.

`hack.cluster` is imported only where it is used, because a bare GPU host lacks what it needs.
"""

import os
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from hack import nccl
from hack.isolated import routed_interfaces

# Otherwise a failed assertion in one of these shows no values.
pytest.register_assert_rewrite(
    *(f"tests.{name}" for name in ("training_checks", "snapshot_runs", "plugin_processes")),
    *(f"tests.{name}" for name in ("local_groups", "kernels", "data_example")),
)

HERE = Path(__file__).parent
NEVER_SKIPPED_IN_CI = [HERE / name for name in ("apiserver", "compatibility", "e2e", "fabric")]
#: These start Ray on this host, so they run only where nothing can leave it.
ONLY_ISOLATED = [HERE / name for name in ("gpu", "local", "matrix/pythons", "rehearsal", "runtime")]


@pytest.fixture(scope="session")
def cluster():
    """A `hack.cluster.Cluster` with KubeRay and the chart. KUBECONFIG and PATH point at it."""
    from hack.cluster import running_cluster

    with running_cluster() as cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.environment.items():
            patch.setenv(name, value)
        yield cluster


@pytest.fixture(scope="session")
def local_cluster(cluster):
    """The same cluster, for tests that cut its power or its network."""
    from hack.cluster import LocalCluster

    if not isinstance(cluster, LocalCluster):
        pytest.skip("this fault can be injected only into the local cluster")
    return cluster


@pytest.fixture(scope="session")
def after_pods():
    """An `ExitStack` that closes once every test's pods are gone, for folders that they mount."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def new_namespace(cluster, after_pods):
    """`with new_namespace() as name`. Leaving starts to delete its groups, and does not wait.

    Their pods stop while the next test runs. Only the end of the session waits for them.
    """

    @contextmanager
    def create():
        name = namespaces.enter_context(cluster.namespace())
        try:
            yield name
        finally:
            cluster.kubectl("delete", "collectivegroups", "--all", "-n", name, "--wait=false")

    with ExitStack() as namespaces:
        yield create


@pytest.fixture
def namespace(new_namespace):
    with new_namespace() as name:
        yield name


def pytest_configure():
    # No test may reach the cluster that its user happens to be logged in to.
    os.environ["KUBECONFIG"] = os.devnull
    os.environ.pop("KUBERNETES_SERVICE_HOST", None)
    # A run in the background inherits an ignored SIGINT, and would pass that on to the processes
    # that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    # A hook and not a fixture, so that it comes before any fixture can start Ray.
    folder = next(filter(item.path.is_relative_to, ONLY_ISOLATED), None)
    if folder and (interfaces := routed_interfaces()):
        pytest.fail(
            f"There is a route out through {', '.join(sorted(interfaces))}. "
            f"Run these tests as: python -m hack.isolated pytest tests/{folder.relative_to(HERE)}",
            pytrace=False,
        )


def pytest_collection_modifyitems(config, items):
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if on_gpu and not nccl.gpu_count():
        config.hook.pytest_deselected(items=on_gpu)
        items[:] = [item for item in items if item not in on_gpu]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return refuse_skip(item.path, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return refuse_skip(collector.path, (yield))


def refuse_skip(path, report):
    guarded = any(path.is_relative_to(folder) for folder in NEVER_SKIPPED_IN_CI)
    if report.skipped and guarded and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"In CI a test on the cluster may not be skipped: {report.longrepr}"
        vars(report).pop("wasxfail", None)  # with which pytest would not count the failure
    return report
