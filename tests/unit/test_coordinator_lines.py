"""A coordinator runs beside its users' code, so the operator must outlast whatever it sends."""

import asyncio
import contextlib
import gzip
import json
from dataclasses import asdict

import pytest
from aiohttp import web

from kubecollective_operator.controller.workqueue import Key
from kubecollective_operator.observe.coordinators import (
    MAX_REPORT_BYTES,
    Coordinators,
    parse_report,
)
from kubecollective_worker.contracts.protocol import Report
from kubecollective_worker.coordinator import diagnosis
from tests.unit.builders import desired, failure, placed

KEY = Key("team", "demo")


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
    "an endless latency": measured(latency_seconds=float("inf")),
    "a bandwidth that Kubernetes cannot store": measured(bus_bandwidth=2**63),
    "a bandwidth that no float can hold": measured(bus_bandwidth=10**400),
}


@pytest.mark.parametrize("data", UNUSABLE.values(), ids=UNUSABLE)
def test_a_report_that_could_not_be_stored_is_refused(data):
    with pytest.raises(ValueError):
        parse_report(data)


def test_an_honest_report_is_read_even_if_a_users_error_was_not_valid_unicode():
    name = b"caf\xe9".decode(errors="surrogateescape")
    error = diagnosis.StepError(0, "ActorFailed", f"cannot load {name}", f"Traceback: {name}")
    verdict = diagnosis.likeliest_cause(
        diagnosis.Evidence("a", [diagnosis.PodEvidence(placed()[0])], error)
    )
    sent = json.dumps(asdict(Report("abc", last_failure=verdict.failure))).encode()
    assert "cannot load caf" in parse_report(sent).last_failure.message


class Line:
    """The operator's line to a server on loopback, which answers each request from `answers`."""

    def __init__(self):
        self.answers, self.requests = {"GET": asyncio.Queue(), "PUT": asyncio.Queue()}, []
        self._changes = asyncio.Queue()
        self.coordinators = Coordinators(self._changes.put_nowait, fence=lambda: None)
        self.address = ""

    def contact(self):
        return self.coordinators.contact(KEY, self.address, "token")

    def answer(self, body=b"", method="GET", **more):
        self.answers[method].put_nowait(web.Response(body=body, **more))

    async def news(self):
        self.contact()
        assert await asyncio.wait_for(self._changes.get(), 10) == KEY
        return self.contact()

    async def handle(self, request):
        self.requests.append((request.path_qs, request.headers["Authorization"]))
        return await self.answers[request.method].get()


def on_a_line(scenario):
    async def run():
        line = Line()
        runner = web.ServerRunner(web.Server(line.handle, handler_cancellation=True))
        async with contextlib.AsyncExitStack() as stack:
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            stack.push_async_callback(line.coordinators.close)
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            line.address = "{}:{}".format(*runner.addresses[0])
            await scenario(line)

    asyncio.run(run())


def test_each_request_has_the_token_and_waits_for_a_report_after_the_last():
    async def scenario(line):
        for serial in (4, 5):
            line.answer(report(serial=serial))
            assert (await line.news()).report.serial == serial
        assert line.requests[:2] == [(f"/v1/report?after={n}", "Bearer token") for n in (-1, 4)]

    on_a_line(scenario)


BAD_ANSWERS = {
    "too large": ({"body": report(more="x" * MAX_REPORT_BYTES)}, "larger than"),
    "an error": ({"status": 401}, "HTTP 401"),
    "a redirect": ({"status": 307, "headers": {"Location": "/elsewhere"}}, "HTTP 307"),
    "compressed": (
        {"body": gzip.compress(report()), "headers": {"Content-Encoding": "gzip"}},
        "validation error",
    ),
    "out of range": ({"body": report(epoch=-1)}, "out of range"),
}


@pytest.mark.parametrize(("answer", "words"), BAD_ANSWERS.values(), ids=BAD_ANSWERS)
def test_a_bad_answer_is_an_error_of_that_line_until_a_good_one_comes(answer, words):
    async def scenario(line):
        line.answer(**answer)
        contact = await line.news()
        assert contact.report is None
        assert words in contact.error
        line.answer(report())
        assert (await line.news()).report == Report("abc123")
        assert all(path.startswith("/v1/report") for path, _ in line.requests)

    on_a_line(scenario)


def test_one_broken_request_and_an_old_report_are_no_news_but_a_new_coordinator_is():
    async def scenario(line):
        line.answer(report(serial=7))
        await line.news()
        line.answer(status=500)
        line.answer(report(serial=6))
        line.answer(report(instance="new", serial=0))
        assert (await line.news()).report == Report("new")

    on_a_line(scenario)


def test_the_answer_to_an_instruction_counts_as_a_report_and_a_refusal_as_an_error():
    async def scenario(line):
        line.contact()
        line.answer(report(applied="digest"), "PUT")
        line.coordinators.instruct(KEY, desired())
        assert (await line.news()).report.applied == "digest"
        line.answer(method="PUT", status=409)
        line.coordinators.instruct(KEY, desired())
        assert "HTTP 409" in (await line.news()).error

    on_a_line(scenario)
