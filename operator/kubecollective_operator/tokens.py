"""Each group's token, derived from one key, so that the operator never reads a group's Secret."""

from __future__ import annotations

import asyncio
import base64
import hmac
import logging
import secrets

from kubecollective_operator import kube
from kubecollective_operator.election import NotLeader

_log = logging.getLogger(__name__)

KEY_SECRET = "kubecollective-key"


async def load_key(api: kube.Kube, namespace: str) -> bytes:
    """Read the key, making it first if need be. The chart cannot: it renders the same each time."""
    while True:
        try:
            return await _read_or_make(api, namespace)
        except (kube.ApiError, kube.Unavailable, NotLeader) as error:
            if isinstance(error, kube.ApiError) and error.status == kube.FORBIDDEN:
                raise  # Leading without the key would only look healthy.
            _log.warning("Cannot read the key: %s", error)
            await asyncio.sleep(1)


async def _read_or_make(api: kube.Kube, namespace: str) -> bytes:
    while (secret := await api.get(kube.SECRETS, namespace, KEY_SECRET)) is None:
        await api.create(
            kube.SECRETS,
            {
                "metadata": {"name": KEY_SECRET, "namespace": namespace},
                "immutable": True,
                "stringData": {"key": secrets.token_hex(32)},
            },
        )
    return base64.b64decode(secret["data"]["key"])


def group_token(key: bytes, uid: str) -> str:
    return hmac.new(key, uid.encode(), "sha256").hexdigest()
