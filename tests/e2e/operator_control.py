"""Stops and kills the operator."""

from contextlib import contextmanager

from hack.cluster import chart
from hack.waiting import wait_for

_HERE = f"--namespace={chart.NAMESPACE}"
_DEPLOYMENT = f"deployment/{chart.RELEASE}"
_KILL = """
for process in /proc/[0-9]*; do
  if [ "$(tr '\\0' ' ' <$process/cmdline)" = "python -m kubecollective_operator " ]; then
    kill -KILL ${process#/proc/} && echo killed
  fi
done 2>/dev/null
"""


def kill(cluster):
    """SIGKILL every replica, and let the next ones skip the back-off and the wait for the Lease."""

    def killed():
        return "killed" in cluster.on_node(cluster.nodes[0], "sh", "-c", _KILL, check=False)

    wait_for(killed, "an operator to kill")
    cluster.kubectl("delete", "pods", "--all", "--force", "--grace-period=0", _HERE)
    cluster.kubectl("delete", "leases", "--all", _HERE)


@contextmanager
def stopped(cluster):
    replicas = cluster.kubectl("get", _DEPLOYMENT, _HERE, "-o=jsonpath={.spec.replicas}")
    cluster.kubectl("scale", _DEPLOYMENT, _HERE, "--replicas=0")
    try:
        wait_for(lambda: not cluster.kubectl("get", "pods", _HERE, "-o=name"), "the operator's end")
        yield
    finally:
        cluster.kubectl("scale", _DEPLOYMENT, _HERE, f"--replicas={replicas}")
