"""One upgrade from the release, under live groups, and then each version's client and plugin
against the other's runtime. They are in one module because they share the groups."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import kubecollective as kc
from hack import paths
from hack.cluster.choice import Choice
from hack.commands import run
from hack.compatibility import breaks, installation, plugin_runs, release, specs, surface
from hack.groups import AppliedGroup
from hack.waiting import wait_for
from tests.compatibility.cluster import client_program
from tests.e2e.conftest import applier
from tests.e2e.inspection import pids, send_signal

SPECS = {
    "warm": specs.WARM,
    "job": specs.job("sleep", "86400"),
    "unschedulable": specs.UNSCHEDULABLE,
}
OLD_CLIENT, NEW_CLIENT = "released client, today's runtime", "today's client, released runtime"


@dataclass
class Upgrade:
    """The release's groups by name, and a `snapshot` of each from before and after."""

    groups: dict[str, AppliedGroup]
    before: dict[str, dict]
    after: dict[str, dict]
    #: By group, the phases that it went through meanwhile.
    phases: dict[str, set[str]]


@dataclass
class Pairing:
    group: AppliedGroup
    client_tree: Path
    runtime_tree: Path


def snapshot(group):
    """All that a restart of any kind would change."""
    status = group.status
    return {
        "epoch": status.epoch,
        "restarts": status.restarts,
        # This shows a status that was not Ready, even if no watch was open to see it.
        "ready since": status.condition("Ready").last_transition_time,
        "specHash": status.spec_hash,
        "coordinator": status.coordinator and status.coordinator.instance,
        "containers": {
            pod["metadata"]["uid"]: [
                each["containerID"] for each in pod["status"].get("containerStatuses", ())
            ]
            for pod in group.pods()
        },
        "processes": processes(group),
    }


def processes(group):
    if group.name == "job":
        (pod,) = group.status.workers[0].pods
        return pids(group, pod.name, "sleep 86400")
    if group.name != "warm":
        return None

    def identify(ctx):
        import os
        import uuid

        return [os.getpid(), ctx.epoch, ctx.state.setdefault("mark", uuid.uuid4().hex)]

    with kc.connect(group.name, group.namespace) as client:
        return {role: client.role(role).run(identify, timeout=60) for role in client.roles}


@pytest.fixture(scope="module")
def apply(local_cluster, new_namespace):
    if Choice.from_environment().built_images:
        pytest.skip("the release's operator is made only as a quick image")
    with new_namespace() as namespace, applier(local_cluster, namespace) as function:
        yield function


@pytest.fixture(scope="module")
def upgrade(local_cluster, apply):
    with installation.released_operator(local_cluster):
        old = {name: apply(name, spec) for name, spec in SPECS.items()}
        old["warm"].wait_ready(timeout=240)
        old["job"].wait_ready(timeout=240)
        wait_for(lambda: processes(old["job"]), "the job's command")
        wait_for(lambda: len(old["unschedulable"].pods()) == 4, "the pods that no node takes")
        before = {name: snapshot(group) for name, group in old.items()}
        seen = {name: len(group.history) - 1 for name, group in old.items()}
        # A connection that is open during the upgrade must outlast it.
        with kc.connect("warm", old["warm"].namespace) as client:
            client.role("trainer").run(lambda ctx: ctx.state.update(kept=True))
            old_leader = installation.leader(local_cluster)
            installation.upgrade(local_cluster)
            assert installation.leader(local_cluster) != old_leader
            # A change to the CRD ends every watch. Applying starts new ones.
            groups = {
                name: apply(name, spec | {"recovery": spec["recovery"] | {"maxRestarts": 7}})
                for name, spec in SPECS.items()
            }
            for group in groups.values():
                group.wait(lambda status: True, "today's operator to answer the new maxRestarts")
            assert client.role("trainer").run(lambda ctx: ctx.state["kept"]) == [True, True]
    after = {name: snapshot(group) for name, group in groups.items()}
    phases = {
        name: {each.group.status.phase for each in old[name].history[seen[name] :] + group.history}
        for name, group in groups.items()
    }
    return Upgrade(groups, before, after, phases)


@pytest.fixture(scope="module")
def todays_group(upgrade, apply):
    return apply("today", specs.WARM)


@pytest.fixture(scope="module", params=[NEW_CLIENT, OLD_CLIENT])
def pairing(request, upgrade, todays_group):
    if request.param == NEW_CLIENT:  # today's group starts meanwhile
        return Pairing(upgrade.groups["warm"], paths.ROOT, release.tree())
    todays_group.wait_ready(timeout=240)
    return Pairing(todays_group, release.tree(), paths.ROOT)


@pytest.fixture(scope="module")
def plugin(pairing):
    return plugin_runs.run_all(pairing.client_tree, pairing.group)


@pytest.fixture(scope="module")
def client_failures(pairing):
    def digest(tree):
        return client_program.runtime_digest(tree / "worker_image" / "kubecollective_worker")

    environment = release.environment(pairing.client_tree) | {
        "EXPECTED_CLIENT": digest(pairing.client_tree),
        "EXPECTED_RUNTIME": digest(pairing.runtime_tree),
    }
    program = (client_program.__file__, pairing.group.namespace, pairing.group.name)
    return json.loads(run(sys.executable, *program, env=environment))


@pytest.mark.parametrize(
    ("name", "phase"), [("warm", "Ready"), ("job", "Ready"), ("unschedulable", "Provisioning")]
)
def test_an_upgrade_from_the_release_restarts_no_group(upgrade, name, phase):
    assert upgrade.after[name] == upgrade.before[name]
    assert upgrade.phases[name] == {phase}


def test_a_planted_restart_shows_in_the_snapshot(upgrade):
    job, before = upgrade.groups["job"], upgrade.after["job"]
    send_signal(job, job.status.workers[0].pods[0].name, "KILL", *before["processes"])
    job.wait_ready(after_epoch=before["epoch"])
    wait_for(lambda: processes(job), "the command to run again")
    changed = {key for key, value in snapshot(job).items() if value != before[key]}
    # A quick restart can end before the operator has written that the job is not Ready.
    assert changed - {"ready since"} == {"epoch", "restarts", "processes"}


def test_the_plugin_gives_the_released_exit_codes_and_json_keys(plugin):
    lost = breaks.in_surface(surface.load(plugin_runs.RECORDED), plugin_runs.surface_of(plugin))
    errors = [f"`{name}` said: {done.stderr}" for name, done in plugin.items() if done.stderr]
    assert not lost, "\n".join([*lost, *errors])


def test_the_plugins_commands_do_their_work(plugin, pairing):
    printed = {name: plugin_runs.documents(done) for name, done in plugin.items()}
    expected = {(rank, f"{rank} {plugin_runs.SENT_TEXT}") for rank in (0, 1)}
    assert {(line["rank"], line["text"]) for line in printed["run"]} == expected
    assert {(line["rank"], line["text"]) for line in printed["logs"]} >= expected
    assert "on rank 1" in plugin["run of a failing command"].stderr

    (check,), (stacks,), (status,), (reset,) = (
        printed[name] for name in ("check", "stacks", "status", "reset")
    )
    assert check["sweep"][-1]["bytes"] == 64
    assert sorted(check["pairs"][0]["nodes"]) == sorted(rank["node"] for rank in check["ranks"])
    assert sum(len(place["ranks"]) for place in stacks) == status["worldSize"] == 3
    assert reset["epoch"] > status["epoch"]
    pairing.group.wait_ready(after_epoch=reset["epoch"] - 1)


@pytest.mark.parametrize("check", [check.__name__ for check in client_program.CHECKS])
def test_the_client_works(client_failures, check):
    assert not client_failures[check], client_failures[check]


def test_todays_operator_records_a_failure_of_either_runtime(client_failures, pairing):
    status = pairing.group.wait(lambda status: status.restarts, "the rank's death to be counted")
    assert (status.last_failure.role, status.last_failure.rank) == ("rollout", 0)


def test_a_plugin_that_names_a_module_which_the_runtime_lacks_is_reported(upgrade, tmp_path):
    tree = shutil.copytree(release.tree(), tmp_path / "tree")
    module = tree / "worker_image/kubecollective_worker/calls/command.py"
    module.rename(module.with_name("moved.py"))
    user = tree / "sdk/kubecollective/plugin/run.py"
    user.write_text(user.read_text().replace("calls.command", "calls.moved"))

    done = plugin_runs.run(tree, upgrade.groups["warm"], *plugin_runs.COMMANDS["run"])
    lost = breaks.in_surface(
        surface.load(plugin_runs.RECORDED), plugin_runs.surface_of({"run": done})
    )
    assert "exit code of `run`: value was 0, is 1" in lost
    assert "kubecollective_worker.calls.moved" in done.stderr
