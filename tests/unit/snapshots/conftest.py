import pytest

from tests.unit.snapshots.pods import Pods


@pytest.fixture(scope="session")
def processes(tmp_path_factory):
    pods = Pods(tmp_path_factory.mktemp("pods"), 3)
    yield pods
    pods.close()


@pytest.fixture
def pods(processes):
    processes.new_run()
    return processes
