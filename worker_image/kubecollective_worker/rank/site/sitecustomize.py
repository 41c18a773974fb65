"""Adds to a job's script what monitors it, the `ray` backend, the debugger, and preloading.

Python imports this at start-up, because its folder is first on the command's PYTHONPATH. The
image's own `sitecustomize`, which this one shadows, still runs.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib.machinery
import importlib.util
import os
import signal
import site
import sys
from collections.abc import Sequence
from types import ModuleType

#: The environment when the script starts, which may change it.
_given: dict[str, str] = {}
#: The values of PYTHONBREAKPOINT that are not the user's choice. `ray.init()` sets the second.
_NO_CHOICE = ("", "ray.util.rpdb._driver_set_trace")
_FINDERS = len(sys.meta_path)
_preloading = os.environ.pop("KUBECOLLECTIVE_PRELOAD", "")


class _AfterTorch:
    """An import hook that acts once, when `import torch` has finished."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_set_up(module: ModuleType) -> None:
            sys.meta_path.remove(self)
            execute(module)
            _set_up_rank()

        spec.loader.exec_module = execute_and_set_up  # type: ignore[method-assign]
        return spec


def _set_up_rank() -> None:
    try:
        from kubecollective_worker import ray_backend
        from kubecollective_worker.process_groups import store, timeouts
        from kubecollective_worker.rank import exit_hooks, launcher, probe, stack, world_check
        from kubecollective_worker.rank.training import torch_hooks, tracker

        if launcher.set_up(on_own_rendezvous=lambda: probe.serve({})):
            return
        probe.serve({})
        store.use_for_rendezvous(_given.get("MASTER_ADDR", ""))
        if _preloading == "wait":
            store.connect_without_back_off(_given["MASTER_ADDR"])
        ray_backend.register()
        rank = int(_given.get("KUBECOLLECTIVE_RANK") or _given.get("RANK", ""))
        exit_hooks.ExitHooks(rank).install()
        torch_hooks.install(tracker.of_process())
        if sys.breakpointhook is _breakpoint:
            search = timeouts.BreakpointSearch(stack.is_users)
            timeouts.lift_new_groups(lambda _: search.found())
        if world_size := _given.get("KUBECOLLECTIVE_WORLD_SIZE"):
            world_check.install(rank, int(world_size))
    except Exception as error:  # The script may bring another Python or torch. It must still run.
        print(f"kubecollective: no hang detection or ray backend here: {error!r}", file=sys.stderr)


def _dump_stack_on_request() -> None:
    """Let the agent see where a script is that has not imported torch, and so has no probe.

    The runtime is not imported for this, because every Python process of the job runs it.
    """
    with contextlib.suppress(KeyError, OSError):
        file = os.path.join(os.environ["KUBECOLLECTIVE_RUN_DIR"], f"{os.getpid()}.stack")
        dump = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(signal.SIGRTMIN + 9, dump, all_threads=True)


def _breakpoint(**options: str) -> None:
    """What `breakpoint()` calls. The script's input is empty, so its prompt must be a client's."""
    if os.environ.get("PYTHONBREAKPOINT", "") not in _NO_CHOICE:
        sys.__breakpointhook__(**options)
        return
    from kubecollective_worker.rank import debugger

    role, rank = _given["ROLE_NAME"], int(_given["KUBECOLLECTIVE_RANK"])
    debugger.stop_in(sys._getframe(1), role, rank, **options)


def _run_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    others = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _monitor() -> None:
    _given.update(os.environ)
    _dump_stack_on_request()
    is_rank = "ROLE_NAME" in _given and "KUBECOLLECTIVE_RANK" in _given
    if is_rank and _given.get("PYTHONBREAKPOINT", "") in _NO_CHOICE:
        sys.breakpointhook = _breakpoint
    if "torch" in sys.modules:
        _set_up_rank()
    else:
        # It finds torch itself, so any hook from the image's `sitecustomize` must come first.
        sys.meta_path.insert(max(len(sys.meta_path) - _FINDERS, 0), _AfterTorch())


def _record_imports() -> None:
    # The script may bring another Python. It must still run, and then starts cold each time.
    with contextlib.suppress(Exception):
        from kubecollective_worker.rank.preload import folder, record

        record.begin(folder.Folder(int(_given["KUBECOLLECTIVE_LOCAL_RANK"])))


def _preload_and_wait() -> None:
    """Return only when the script shall run. Python would run it after any exception, too."""
    try:
        given = dict(os.environ)
        _run_hidden_sitecustomize()
        from kubecollective_worker.rank.preload import folder, waiting

        own = folder.Folder(int(given["KUBECOLLECTIVE_LOCAL_RANK"]))
        recorder = waiting.Waiting(own, given).run()
    except BaseException as error:
        with contextlib.suppress(BaseException):
            print(f"kubecollective: preloading has failed: {error!r}", file=sys.stderr, flush=True)
        os._exit(os.EX_SOFTWARE)
    _monitor()
    recorder.install()


if _packages := os.environ.get("KUBECOLLECTIVE_PACKAGES"):
    site.addsitedir(_packages)  # It is on the path already, but Python has not read its .pth files.
if _preloading == "wait":
    _preload_and_wait()
else:
    _monitor()
    _run_hidden_sitecustomize()
    if _preloading == "record":
        _record_imports()
