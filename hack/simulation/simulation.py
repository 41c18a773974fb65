"""Starts and drives a simulation. Its fake pods and coordinators run in a thread of their own."""

import asyncio
import itertools
import json
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from hack import isolated
from hack.cluster import LOCAL_IMAGES, Cluster, chart
from hack.cluster.layout import API_PORT
from hack.errors import SetupError
from hack.simulation import downloads, relay
from hack.simulation.api import Api, Json
from hack.simulation.control_plane import ControlPlane
from hack.simulation.coordinators import Coordinators, FakeCoordinator
from hack.simulation.pods import Pods
from hack.simulation.replica import ReplicaProcess
from hack.waiting import wait_for
from kubecollective.api import API_VERSION, KIND, PLURAL

T = TypeVar("T")

_AT_ONCE = 8


class Simulation:
    def __init__(self, plane: ControlPlane, loop: asyncio.AbstractEventLoop) -> None:
        self.plane, self._loop = plane, loop
        #: For kubectl and helm, as the administrator.
        self.cluster = Cluster(plane.admin, LOCAL_IMAGES)
        self.coordinators, self.relay = Coordinators(), relay.ApiRelay()
        #: Each version of each group, by its namespace and name.
        self.history: defaultdict[tuple[str, str], list[Json]] = defaultdict(list)
        self._numbers = itertools.count(1)
        self._api = self._on_loop(lambda: Api(plane))
        self._pods = Pods(self._api)

    def call(self, method: str, path: str, body: object = None) -> Json:
        return self._run(self._api.call(method, path, body))

    def namespace(self, name: str) -> str:
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        accounts = f"/api/v1/namespaces/{name}/serviceaccounts"
        wait_for(lambda: self.call("GET", accounts)["items"], "the controller manager", 120)
        return name

    def install(self, release: str, namespace: str, values: Json, *options: str) -> None:
        """Install or upgrade the chart. Its pods stay pending: `operator` runs in their place."""
        self.cluster.helm(
            *("upgrade", "--install", release, str(chart.FOLDER), f"--namespace={namespace}"),
            *("--reset-values", "--values=-", *options),
            input=json.dumps(values),
        )

    @contextmanager
    def operator(
        self,
        deployment: str = chart.RELEASE,
        namespace: str = chart.NAMESPACE,
        relayed: bool = False,
        **settings: object,
    ) -> Iterator[ReplicaProcess]:
        """A replica with the environment and the service account of that Deployment's pods."""
        stored = self.call("GET", f"/apis/apps/v1/namespaces/{namespace}/deployments/{deployment}")
        pod, number = stored["spec"]["template"]["spec"], next(self._numbers)
        account = f"/api/v1/namespaces/{namespace}/serviceaccounts/{pod['serviceAccountName']}"
        token = self.call("POST", f"{account}/token", {"spec": {}})["status"]["token"]
        name = f"replica{number}"
        environment = {
            **{each["name"]: each.get("value", "") for each in pod["containers"][0]["env"]},
            **{f"KUBECOLLECTIVE_{key.upper()}": str(value) for key, value in settings.items()},
            "KUBECONFIG": str(
                self.plane.kubeconfig(name, token, relay.PORT if relayed else API_PORT)
            ),
        }
        replica = ReplicaProcess(
            name, 9000 + number, environment, self.plane.folder / f"{name}.log"
        )
        try:
            yield replica
        finally:
            replica.stop()

    def create(self, namespace: str, spec: Json, *names: str) -> None:
        waiting = iter(names)

        async def create_some() -> None:
            for name in waiting:
                group = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}}
                await self._api.call("POST", groups(namespace), group | {"spec": spec})

        async def create_all() -> None:
            await asyncio.gather(*(create_some() for _ in range(_AT_ONCE)))

        self._run(create_all())

    def status(self, namespace: str, name: str) -> Json:
        versions = self.history.get((namespace, name))
        return dict(versions[-1].get("status", {})) if versions else {}

    def wait_for_phase(self, phase: str, namespace: str, *names: str, timeout: float = 90) -> None:
        def others() -> list[str]:
            return [name for name in names if self.status(namespace, name).get("phase") != phase]

        try:
            wait_for(lambda: not others(), f"{phase} in {namespace}", timeout, interval=0.05)
        except TimeoutError as error:
            examples = {name: self.status(namespace, name) for name in others()[:1]}
            raise TimeoutError(f"{error} {len(others())} are not, such as {examples}") from None

    def with_coordinator(self, namespace: str, name: str, do: Callable[[FakeCoordinator], T]) -> T:
        return self._on_loop(lambda: do(self.coordinators.at[self._pods.heads[namespace, name]]))

    async def serve(self) -> None:
        """Run the fake pods, the fake coordinators and the relay, until cancelled."""
        coordinators, relayed = await self.coordinators.serve(), await self.relay.serve()
        try:
            await asyncio.gather(self._pods.run(), self._record())
        finally:
            relayed.close()
            await coordinators.cleanup()
            await self._api.session.close()

    async def _record(self) -> None:
        async for _, group in self._api.watch(f"/apis/{API_VERSION}/{PLURAL}"):
            group["metadata"].pop("managedFields", None)
            self.history[group["metadata"]["namespace"], group["metadata"]["name"]].append(group)

    def _run(self, job: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(job, self._loop).result()

    def _on_loop(self, function: Callable[[], T]) -> T:
        async def job() -> T:
            return function()

        return self._run(job())


def groups(namespace: str) -> str:
    return f"/apis/{API_VERSION}/namespaces/{namespace}/{PLURAL}"


@contextmanager
def running_simulation() -> Iterator[Simulation]:
    """Start a simulation, with the chart installed and no operator running yet."""
    if isolated.routed_interfaces():
        raise SetupError("A simulation listens on fixed ports. Run it with -m hack.simulation.")
    with ExitStack() as stack:
        # In memory, as etcd would otherwise wait for the disk on every write.
        plane = ControlPlane(
            Path(
                stack.enter_context(
                    tempfile.TemporaryDirectory(prefix="simulation-", dir="/dev/shm")
                )
            )
        )
        stack.callback(plane.stop)
        plane.start_etcd()
        plane.start_api_server()
        loop = stack.enter_context(_event_loop())
        simulation = Simulation(plane, loop)
        asyncio.run_coroutine_threadsafe(simulation.serve(), loop)
        simulation.cluster.kubectl("create", f"--filename={downloads.ray_cluster_crd()}")
        simulation.install(chart.RELEASE, chart.NAMESPACE, {}, "--create-namespace")
        plane.start_controller_manager()  # last, since it looks for new CRDs only now and then
        yield simulation


@contextmanager
def _event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    async def cancel_all() -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        asyncio.run_coroutine_threadsafe(cancel_all(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
