"""The clusters that tests, benchmarks and the demo run on. See docs/local-cluster.md.

with running_cluster() as cluster, cluster.namespace() as namespace:
    cluster.kubectl("get", "pods", "--namespace", namespace)
"""

from hack.cluster.client import Cluster
from hack.cluster.images import LOCAL_IMAGES, Images
from hack.cluster.lifecycle import running_cluster
from hack.cluster.local import LocalCluster

__all__ = ["LOCAL_IMAGES", "Cluster", "Images", "LocalCluster", "running_cluster"]
