"""Tensors go straight between pods unless that would weaken the group, or cannot work."""

import contextlib
import logging
import socket

import pytest
import torch
import torch.distributed as dist

from bench import ray_backend_ranks
from hack.cluster import pki
from kubecollective_worker.host import environment, sockets
from kubecollective_worker.rank.state import checkpoints
from kubecollective_worker.rank.state.world import World
from kubecollective_worker.ray_backend import relay, transport_choice
from tests.runtime.ray_backend.ranks import Ranks, error_of, ray_node

MIB = 1 << 20


def new_group_with(rank, variables, only=1):
    """The transport of a new group, in which one rank has these variables, and the warnings."""
    warnings, handler = [], logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    transport_choice._log.addHandler(handler)
    try:
        with environment.changed(variables if rank == only else {}):
            group = dist.new_group()
    finally:
        transport_choice._log.removeHandler(handler)
    dist.all_reduce(total := torch.ones(MIB), group=group)
    assert total.eq(group.size()).all()
    return group.transport, warnings


def bytes_through_ray(rank):
    sent, send = [], relay.RelayClient.send

    def counted(self, address, metadata, data=b""):
        sent.append(len(data))
        return send(self, address, metadata, data)

    relay.RelayClient.send = counted
    try:
        for size in (1024, MIB):
            for call in ray_backend_ranks.operations(size).values():
                call(None)
        dist.barrier()
    finally:
        relay.RelayClient.send = send
    return dist.group.WORLD.transport, sum(sent)


def test_by_default_no_byte_of_any_operation_goes_through_ray(ranks):
    assert ranks.run("aabb", bytes_through_ray) == [("Gloo", 0)] * 4
    assert ranks.run("aa", bytes_through_ray) == [(None, 0)] * 2


def test_one_rank_that_asks_for_ray_decides_for_all(ranks):
    transports, sent = zip(*ranks.run("aabB", bytes_through_ray), strict=True)
    assert set(transports) == {"Ray"} and sent[0] > 4 * MIB


@pytest.mark.parametrize(
    ("value", "transport"), [("ray", "Ray"), (" Ray\r", "Ray"), ("auto", "Gloo")]
)
def test_the_setting_is_read_as_people_type_it(ranks, value, transport):
    found = ranks.run("ab", new_group_with, {transport_choice.VARIABLE: value})
    assert found == [(transport, [])] * 2


@pytest.mark.parametrize(("layout", "backend"), [("ab", "gloo"), ("AB", "ray")])
def test_a_state_and_its_checkpoints_stay_on_ray_with_the_tensors(ranks, tmp_path, layout, backend):
    def save(rank):
        world = World()
        checkpoints._save({"model": torch.nn.Linear(2, 2)}, tmp_path, world)
        return dist.get_backend(world.group), world.decide(rank, lambda ranks: ranks[::-1])

    assert ranks.run(layout, save) == [(backend, 1), (backend, 0)]
    assert checkpoints._Saved(tmp_path).world_size == 2


def test_a_misspelled_setting_is_an_error_on_every_rank(ranks):
    def form(rank):
        return error_of(new_group_with, rank, {transport_choice.VARIABLE: "rya"}, 2)

    for error in ranks.run("abb", form):
        assert "rank 2: KUBECOLLECTIVE_TRANSPORT must be auto or ray, not 'rya'" in error


def test_a_pod_without_an_address_for_gloo_goes_through_ray_and_says_why(ranks):
    (first, (warning,)), second = ranks.run("ab", new_group_with, {"GLOO_SOCKET_IFNAME": "absent"})
    assert (first, second) == ("Ray", ("Ray", []))
    assert "rank 1 has no address for Gloo: GLOO_SOCKET_IFNAME is 'absent'" in warning


def test_if_gloo_fails_after_the_probe_all_go_through_ray(ranks):
    def form(rank):
        def refuse(*arguments):
            raise RuntimeError("a proxy answered")

        mesh, seconds = transport_choice.Mesh, transport_choice._CONNECT_SECONDS
        transport_choice.Mesh, transport_choice._CONNECT_SECONDS = refuse if rank else mesh, 0.5
        try:
            return new_group_with(rank, {})
        finally:
            transport_choice.Mesh, transport_choice._CONNECT_SECONDS = mesh, seconds

    (first, (warning,)), second = ranks.run("ab", form)
    assert (first, second) == ("Ray", ("Ray", []))
    assert "because Gloo could not connect rank 0" in warning


def test_the_probe_tells_a_closed_port_from_one_that_never_answers(monkeypatch):
    monkeypatch.setattr(transport_choice, "_PROBE_SECONDS", 0.2)
    with contextlib.ExitStack() as stack:
        listening, full = (
            stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=backlog))
            for backlog in (8, 0)
        )
        stack.enter_context(socket.create_connection(full.getsockname()))  # Linux drops the next.
        closed = stack.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))

        def probe(other):
            return transport_choice._first_unreachable(
                [listening.getsockname(), other.getsockname()]
            )

        assert probe(listening) is None
        assert probe(closed) == (1, "Connection refused")
        assert probe(full) == (1, "no answer")


def test_a_cluster_with_rays_tls_keeps_it_and_opens_no_connection_of_gloos(tmp_path):
    def use(rank):
        transport, sent = bytes_through_ray(rank)
        return transport, sent > 4 * MIB, sockets.gloo_loops()

    for name, text in pki.generate().items():
        (tmp_path / name).write_text(text)
    files = {"CA_CERT": "ca.crt", "SERVER_CERT": "api.crt", "SERVER_KEY": "api.key"}
    tls = {f"RAY_TLS_{name}": str(tmp_path / file) for name, file in files.items()}
    tls["RAY_USE_TLS"] = "1"
    with ray_node(tls) as variables, contextlib.closing(Ranks(variables)) as pool:
        assert pool.run("ab", use) == [("Ray", True, {})] * 2
