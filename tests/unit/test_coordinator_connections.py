"""The operator's connection to a coordinator, whose responses are untrusted input."""

import asyncio
import contextlib
import gzip
import json
from dataclasses import asdict

import pytest
from aiohttp import web

from kubecollective_operator.controller.workqueue import GroupKey
from kubecollective_operator.observe.coordinators import (
    MAX_REPORT_BYTES,
    CoordinatorConnections,
    parse_report,
)
from kubecollective_worker.contracts.protocol import Report
from kubecollective_worker.coordinator import diagnosis
from tests.unit.builders import desired, failure, placed

KEY = GroupKey("team", "demo")


def report(**fields):
    return json.dumps({"instance": "abc123", **fields}).encode()


def failed(**fields):
    return report(last_failure=asdict(failure()) | fields)


def measured(**fields):
    found = {"first_collective_seconds": 1, "latency_seconds": 1, "bus_bandwidth": 1} | fields
    return report(roles=[{"name": "a", "step": "Ready", "verification": found}])


UNUSABLE = {
    "nothing": b"",
    "no JSON": b"<html>",
    "no UTF-8": b'{"instance": "\xff"}',
    "a list": b"[]",
    "endless nesting": b'{"instance": "a", "more": ' + b"[" * 100_000,
    "a long instance": report(instance="a" * 65),
    "a negative count": report(charged=-1),
    "an epoch that Kubernetes cannot store": report(epoch=2**63),
    "such an epoch in a link": report(links=[{"name": "a", "step": "Ready", "epoch": 2**63}]),
    "a time after the calendar ends": failed(time=1e18),
    "a time that is no number": failed(time=float("nan")),
    "a reason with a line break": failed(reason="Ready\n"),
    "such a reason in a recovery": report(
        recoveries=[{"number": 1, "role": "", "reason": "a b", "message": ""}]
    ),
    "an endless latency": measured(latency_seconds=float("inf")),
    "a bandwidth that Kubernetes cannot store": measured(bus_bandwidth=2**63),
    "a bandwidth that no float can hold": measured(bus_bandwidth=10**400),
}


@pytest.mark.parametrize("data", UNUSABLE.values(), ids=UNUSABLE)
def test_a_report_that_could_not_be_stored_is_refused(data):
    with pytest.raises(ValueError):
        parse_report(data)


def test_a_valid_report_is_read_even_if_a_users_error_was_not_valid_unicode():
    name = b"caf\xe9".decode(errors="surrogateescape")
    error = diagnosis.StepError(0, "ActorFailed", f"cannot load {name}", f"Traceback: {name}")
    found = diagnosis.likeliest_cause(
        diagnosis.Evidence("a", [diagnosis.PodEvidence(placed()[0])], error)
    )
    sent = json.dumps(asdict(Report("abc", last_failure=found.failure))).encode()
    assert "cannot load caf" in parse_report(sent).last_failure.message


class FakeCoordinator:
    """A server on loopback that answers from `responses`, and the operator's connection to it."""

    def __init__(self):
        self.responses, self.requests = {"GET": asyncio.Queue(), "PUT": asyncio.Queue()}, []
        self._changes = asyncio.Queue()
        self.coordinators = CoordinatorConnections(
            self._changes.put_nowait, check_leader=lambda: None
        )
        self.address = ""

    def state(self):
        return self.coordinators.state(KEY, self.address, "token")

    def respond(self, body=b"", method="GET", **more):
        self.responses[method].put_nowait(web.Response(body=body, **more))

    async def next_state(self):
        self.state()
        assert await asyncio.wait_for(self._changes.get(), 10) == KEY
        return self.state()

    async def handle(self, request):
        self.requests.append((request.path_qs, request.headers["Authorization"]))
        return await self.responses[request.method].get()


def with_server(scenario):
    async def run():
        server = FakeCoordinator()
        runner = web.ServerRunner(web.Server(server.handle, handler_cancellation=True))
        async with contextlib.AsyncExitStack() as stack:
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            stack.push_async_callback(server.coordinators.close)
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            server.address = "{}:{}".format(*runner.addresses[0])
            await scenario(server)

    asyncio.run(run())


def test_each_request_has_the_token_and_waits_for_a_report_after_the_last():
    async def scenario(server):
        for serial in (4, 5):
            server.respond(report(serial=serial))
            assert (await server.next_state()).report.serial == serial
        assert server.requests[:2] == [(f"/v1/report?after={n}", "Bearer token") for n in (-1, 4)]

    with_server(scenario)


BAD_RESPONSES = {
    "too large": ({"body": report(more="x" * MAX_REPORT_BYTES)}, "larger than"),
    "an error": ({"status": 401}, "HTTP 401"),
    "a redirect": ({"status": 307, "headers": {"Location": "/elsewhere"}}, "HTTP 307"),
    "compressed": (
        {"body": gzip.compress(report()), "headers": {"Content-Encoding": "gzip"}},
        "validation error",
    ),
    "out of range": ({"body": report(epoch=-1)}, "out of range"),
}


@pytest.mark.parametrize(("response", "text"), BAD_RESPONSES.values(), ids=BAD_RESPONSES)
def test_a_bad_response_is_an_error_of_that_connection_until_a_good_one_comes(response, text):
    async def scenario(server):
        server.respond(**response)
        state = await server.next_state()
        assert state.report is None
        assert text in state.error
        server.respond(report())
        assert (await server.next_state()).report == Report("abc123")
        assert all(path.startswith("/v1/report") for path, _ in server.requests)

    with_server(scenario)


def test_one_failed_poll_and_an_old_report_change_nothing_but_a_new_coordinator_does():
    async def scenario(server):
        server.respond(report(serial=7))
        await server.next_state()
        server.respond(status=500)
        server.respond(report(serial=6))
        server.respond(report(instance="new", serial=0))
        assert (await server.next_state()).report == Report("new")

    with_server(scenario)


def test_the_response_to_the_desired_state_counts_as_a_report_and_a_rejection_as_an_error():
    async def scenario(server):
        server.state()
        server.respond(report(applied="digest"), "PUT")
        server.coordinators.send_desired_state(KEY, desired())
        assert (await server.next_state()).report.applied == "digest"
        server.respond(method="PUT", status=409)
        server.coordinators.send_desired_state(KEY, desired())
        assert "HTTP 409" in (await server.next_state()).error

    with_server(scenario)
