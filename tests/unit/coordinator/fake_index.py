"""What a fake agent's installer finds. Its packages need no others."""

import asyncio

from kubecollective_worker.contracts.errors import FormationError
from kubecollective_worker.contracts.packages import INSTALL_FAILED, name_of

INSTALL_SECONDS = 20.0


class FakeIndex:
    def __init__(self):
        #: By name, the latest version.
        self.latest = {"einops": 1, "numpy": 1, "peft": 1}
        #: The uids of pods in which every installation fails.
        self.full_disks = set()

    async def resolve(self, agent, requirements, prefer):
        earlier = {name_of(pin): pin for pin in prefer}
        pins = [
            each if "==" in each else earlier.get(each, f"{each}=={self.latest.get(each)}")
            for each in requirements
        ]
        await self.download(agent, pins)
        return tuple(sorted(pins))

    async def download(self, agent, pins):
        await asyncio.sleep(INSTALL_SECONDS)
        if agent.container.node.pod_uid in self.full_disks:
            raise FormationError(INSTALL_FAILED, "uv ended with 2\nNo space left on device")
        if missing := [name for name in map(name_of, pins) if name not in self.latest]:
            raise FormationError(INSTALL_FAILED, f"uv ended with 1\n{missing[0]} was not found")
