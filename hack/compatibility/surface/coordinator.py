"""The coordinator's routes, and the JSON that it exchanges with the operator."""

import contextlib
import os
import runpy
from pathlib import Path
from typing import Any
from unittest import mock

from aiohttp import web
from pydantic import TypeAdapter

from hack.compatibility.surface import Surface, python, schemas

#: Each message is found by some of its keys, because its class may move and change its name.
_MESSAGES = {"desired": {"instance", "group", "roles"}, "report": {"instance", "serial", "roles"}}


class _Stop(Exception):
    pass


def read(tree: Path) -> Surface:
    surface: Surface = {
        f"coordinator route {route.method} {route.resource.canonical}": {}
        for route in _application().router.routes()
        if route.resource and route.method != "HEAD"
    }
    classes: set[Any] = set(filter(python.is_ours, python.loaded_values()))
    for name, keys in _MESSAGES.items():
        for cls in classes:
            if keys <= getattr(cls, "__dataclass_fields__", {}).keys():
                surface |= schemas.flatten(f"protocol {name}", TypeAdapter(cls).json_schema())
    return surface


def _application() -> web.Application:
    """Start the coordinator as its pod does, and stop it before it listens or joins Ray."""
    with (
        mock.patch.dict(os.environ, RAY_AUTH_TOKEN="unused"),
        mock.patch("ray.init", side_effect=RuntimeError("joins Ray before it has its routes")),
        mock.patch.object(web.AppRunner, "__init__", side_effect=_Stop) as runner,
        contextlib.suppress(_Stop),
    ):
        runpy.run_module("kubecollective_worker.coordinator", run_name="__main__")
    application: web.Application = runner.call_args.args[0]
    return application
