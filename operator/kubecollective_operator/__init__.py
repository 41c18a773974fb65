"""The operator: turns each CollectiveGroup into a RayCluster, and reports on it."""
