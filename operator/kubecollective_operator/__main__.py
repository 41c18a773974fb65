"""Puts the operator together, and runs it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os

from kubecollective_operator import health, tokens, watches
from kubecollective_operator.coordinators import Coordinators
from kubecollective_operator.kube import Kube
from kubecollective_operator.observer import Observer
from kubecollective_operator.reconciler import Reconciler
from kubecollective_operator.settings import Settings
from kubecollective_operator.workqueue import WorkQueue

_WORKERS = 16


async def run(settings: Settings) -> None:
    async with contextlib.AsyncExitStack() as stack:
        ready, queue = asyncio.Event(), WorkQueue()
        stack.push_async_callback((await health.serve(ready)).cleanup)
        api = await Kube.connect()
        stack.push_async_callback(api.close)
        coordinators = Coordinators(changed=queue.add)
        stack.push_async_callback(coordinators.close)
        observer = Observer(api, coordinators, await tokens.load_key(api, settings.namespace))
        reconciler = Reconciler(api, observer, coordinators, settings)
        for _ in range(_WORKERS):
            stack.callback(asyncio.create_task(queue.work(reconciler.reconcile)).cancel)
        await watches.watch(queue, observer, settings.watch_namespace, ready)


if __name__ == "__main__":
    installed = Settings.from_environment(os.environ)
    logging.basicConfig(
        level=installed.log_level.upper(), format="%(asctime)s %(levelname)s %(name)s %(message)s"
    )
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)
    asyncio.run(run(installed))
