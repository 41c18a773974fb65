"""Runs the release on the local cluster, to record its stored objects and its plugin's output."""

from contextlib import ExitStack

from hack.cluster import LocalCluster, running_cluster
from hack.cluster.choice import Choice
from hack.compatibility import installation, plugin_runs, release, specs, stored_objects, surface
from hack.groups import AppliedGroup, Json, applied

#: Kills the rank that has started it.
_KILL_THE_RANK = """
import psutil
print("about to kill the rank", flush=True)
next(p for p in psutil.Process().parents() if p.cmdline()[0].startswith("ray::")).kill()
"""


def record() -> None:
    with ExitStack() as stack:
        cluster = stack.enter_context(running_cluster(Choice()))
        assert isinstance(cluster, LocalCluster)
        stack.enter_context(installation.released_operator(cluster))
        namespace = stack.enter_context(cluster.namespace("release"))

        def apply(name: str, spec: Json) -> AppliedGroup:
            return stack.enter_context(applied(cluster, namespace, name, spec))

        unschedulable = apply("unschedulable", specs.UNSCHEDULABLE)
        since = unschedulable.history[0].group.metadata.resource_version
        succeeding = apply("succeeding", specs.job("true") | {"releaseAfterFinishedSeconds": 0})
        failing = apply("failing", specs.job("sh", "-c", "echo out of luck; exit 3"))
        warm = apply("warm", specs.WARM)
        succeeding.wait(lambda status: status.phase == "Succeeded", "the job's success", 300)
        failing.wait(lambda status: status.phase == "Failed", "the job's failure", 300)
        warm.wait_ready(timeout=300)

        runs = plugin_runs.run_all(release.tree(), warm)
        _kill_a_rank_then_suspend_and_delete(warm)
        objects = stored_objects.last_of_each_phase(cluster, namespace, since)
    plugin_runs.RECORDED.write_text(surface.dumps(plugin_runs.surface_of(runs)))
    stored_objects.RECORDED.write_text(surface.dumps(objects))


def _kill_a_rank_then_suspend_and_delete(warm: AppliedGroup) -> None:
    plugin_runs.run(
        release.tree(), warm, "run", "--role=rollout", "--", "python", "-c", _KILL_THE_RANK
    )
    warm.wait(lambda status: status.last_failure and status.phase == "Ready", "the recovery")
    warm.patch({"suspend": True})
    warm.wait(lambda status: status.phase == "Suspended", "the suspension")
    warm.delete()
    warm.wait_gone()
