"""Groups of several roles: links between them, and resizing one while the others run."""

import pytest

from kubecollective_operator.plan.actions import CreateCluster
from tests.unit.builders import JOB, ROLLOUT, WARM, WEIGHTS
from tests.unit.world import World


def test_a_link_forms_again_with_either_of_its_roles_and_leaves_the_other_alone():
    world = World.ready(WARM, ROLLOUT, links=[WEIGHTS])
    (link,) = world.status.links
    assert (link.ready, link.world_size, link.epoch) == (True, 3, 3)
    world.fail_rank("rollout")
    status = world.settle().status
    assert [each.epoch for each in (*status.workers, *status.links)] == [1, 4, 5]


def test_a_link_that_cannot_form_stalls_the_group_with_its_error_and_counts_no_restart():
    world = World(WARM, ROLLOUT, links=[WEIGHTS])
    world.link_error = "no route"
    assert world.settle().wait(120).reason("Stalled") == "LinkFailed"
    assert (world.message(), world.status.restarts) == ("Link weights: no route", 0)
    world.link_error = ""
    assert world.wait(30).is_true("Ready")


@pytest.mark.parametrize("replicas", [1, 3], ids=["shrunk", "grown"])
def test_one_role_is_resized_in_place_and_is_not_ready_until_it_has_its_new_size(replicas):
    world = World.ready(WARM, ROLLOUT, links=[WEIGHTS])
    trainers, rollouts = world.status.workers
    world.edit(WARM, ROLLOUT | {"replicas": replicas}, links=[WEIGHTS])
    world.reconcile()
    assert not world.is_true("Ready")
    status = world.settle().status
    assert (status.phase, status.world_size, status.restarts) == ("Ready", 4 + replicas, 0)
    assert status.workers[0] == trainers
    assert status.workers[1].pods[:2] == rollouts.pods[:replicas]
    assert (len(world.workers), world.actions_of(CreateCluster)) == (2 + replicas, [])


def test_all_pods_of_a_job_are_replaced_when_any_role_is_resized():
    world = World.ready(JOB, ROLLOUT)
    world.edit(JOB, ROLLOUT | {"replicas": 3})
    assert (world.settle().status.world_size, len(world.actions_of(CreateCluster))) == (7, 1)
