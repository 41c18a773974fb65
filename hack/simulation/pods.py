"""A fake of KubeRay, the scheduler and the kubelets: each RayCluster gets running pods.

The pods are real objects, made from the operator's own templates. Nothing runs in them.
"""

import asyncio
import contextlib
import ipaddress
import itertools

from hack.simulation.api import Api, Json, RequestFailed

NODES = 512
#: Each address of 127.0.0.0/8 is on loopback, so each coordinator can have its own.
_FIRST_ADDRESS = ipaddress.ip_address("127.16.0.1")
_AT_ONCE = 4


class Pods:
    def __init__(self, api: Api) -> None:
        self._api, self._numbers = api, itertools.count()
        self._nodes: dict[str, asyncio.Task[None]] = {}
        #: The address of the latest head of each RayCluster, by its namespace and name.
        self.heads: dict[tuple[str, str], str] = {}

    async def run(self) -> None:
        known: set[str] = set()
        waiting: asyncio.Queue[Json] = asyncio.Queue()

        async def watch() -> None:
            async for _, cluster in self._api.watch("/apis/ray.io/v1/rayclusters"):
                if cluster["metadata"]["uid"] not in known:
                    known.add(cluster["metadata"]["uid"])
                    waiting.put_nowait(cluster)

        async def populate() -> None:
            while True:
                with contextlib.suppress(RequestFailed):  # it was deleted meanwhile
                    await self._populate(await waiting.get())

        await asyncio.gather(watch(), *(populate() for _ in range(_AT_ONCE)))

    async def _populate(self, cluster: Json) -> None:
        metadata, spec = cluster["metadata"], cluster["spec"]
        await self._start(metadata, "head", spec["headGroupSpec"]["template"])
        for role in spec["workerGroupSpecs"]:
            for _ in range(role["replicas"]):
                await self._start(metadata, "worker", role["template"])

    async def _start(self, cluster: Json, kind: str, template: Json) -> None:
        number = next(self._numbers)
        node, address = f"node{number % NODES}", str(_FIRST_ADDRESS + number)
        if node not in self._nodes:
            self._nodes[node] = asyncio.create_task(self._join(node))
        await self._nodes[node]
        if kind == "head":
            self.heads[cluster["namespace"], cluster["name"]] = address
        owner = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "controller": True}
        metadata = {
            "name": f"{cluster['name']}-{kind}-{number}",
            "labels": template["metadata"]["labels"] | {"ray.io/node-type": kind},
            "ownerReferences": [owner | {"name": cluster["name"], "uid": cluster["uid"]}],
        }
        # No kubelet would confirm a deletion.
        spec = template["spec"] | {"nodeName": node, "terminationGracePeriodSeconds": 0}
        pods = f"/api/v1/namespaces/{cluster['namespace']}/pods"
        await self._api.call("POST", pods, {"metadata": metadata, "spec": spec})
        running = {"state": {"running": {}}, "ready": True, "restartCount": 0, "imageID": ""}
        status = {
            "phase": "Running",
            "podIP": address,
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [
                running | {"name": each["name"], "image": each["image"]}
                for each in spec["containers"]
            ],
        }
        await self._api.call("PATCH", f"{pods}/{metadata['name']}/status", {"status": status})

    async def _join(self, name: str) -> None:
        status = {"conditions": [{"type": "Ready", "status": "True"}]}
        node = {"metadata": {"name": name}, "status": status}
        await self._api.call("POST", "/api/v1/nodes", node)
