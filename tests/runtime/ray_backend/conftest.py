"""One Ray cluster of two nodes and one pool of ranks, both outside the pytest process."""

import secrets
import sys

import pytest

from tests.runtime.ray_backend.ranks import Process, Ranks


@pytest.fixture(scope="session")
def two_ray_nodes():
    """The environment in which `ray.init()` joins nodes that have the resources a and b."""

    def start():
        from ray.cluster_utils import Cluster

        sys.cluster = cluster = Cluster()
        small = {"num_cpus": 0, "object_store_memory": 200 << 20}
        keep_workers = {
            "idle_worker_killing_time_threshold_ms": 600_000
        }  # workers are slow to start
        cluster.add_node(
            resources={"a": 100}, include_dashboard=False, _system_config=keep_workers, **small
        )
        cluster.add_node(resources={"b": 100}, **small)
        return cluster.address

    environment = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    owner = Process(environment)
    try:
        yield {**environment, "RAY_ADDRESS": owner.call(start)}
        owner.call(lambda: sys.cluster.shutdown())
    finally:
        owner.kill()


@pytest.fixture(scope="session")
def ranks(two_ray_nodes):
    pool = Ranks(two_ray_nodes)
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def driver(two_ray_nodes):
    def connect():
        import ray

        ray.init(log_to_driver=False)

    process = Process(two_ray_nodes)
    process.call(connect)
    yield process
    process.kill()
