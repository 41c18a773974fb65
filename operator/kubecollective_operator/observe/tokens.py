"""Derives each group's token from one key, so that the operator never reads a group's Secret."""

from __future__ import annotations

import asyncio
import base64
import hmac
import logging
import secrets

from kubecollective_operator.controller.election import NotLeader
from kubecollective_operator.kube import api_server

_log = logging.getLogger(__name__)

KEY_SECRET = "kubecollective-key"


async def load_key(api: api_server.ApiServer, namespace: str) -> bytes:
    """Read the key from its Secret, and create that first if it is missing.

    The chart cannot create a random key, because it must render the same each time.
    """
    while True:
        try:
            return await _read_or_create(api, namespace)
        except (api_server.ApiStatusError, api_server.ApiUnavailable, NotLeader) as error:
            if (
                isinstance(error, api_server.ApiStatusError)
                and error.status == api_server.FORBIDDEN
            ):
                raise  # A leader without the key would look healthy and do nothing.
            _log.warning("Cannot read the key: %s", error)
            await asyncio.sleep(1)


async def _read_or_create(api: api_server.ApiServer, namespace: str) -> bytes:
    while (secret := await api.get(api_server.SECRETS, namespace, KEY_SECRET)) is None:
        await api.create(
            api_server.SECRETS,
            {
                "metadata": {"name": KEY_SECRET, "namespace": namespace},
                "immutable": True,
                "stringData": {"key": secrets.token_hex(32)},
            },
        )
    return base64.b64decode(secret["data"]["key"])


def group_token(key: bytes, uid: str) -> str:
    return hmac.new(key, uid.encode(), "sha256").hexdigest()
