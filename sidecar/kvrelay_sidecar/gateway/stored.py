"""Finds the instance that holds a stored response.

A response's id ends in a tag of its instance, so any gateway can find it and none keeps a table.
A stream that is continued keeps its id, so the tag is only where the search begins.
"""

import asyncio
import hashlib
import re
import secrets
from urllib.parse import quote

from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.calls import Call, InstanceLost
from kvrelay_sidecar.cluster.directory import STARTING
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.unpaired import ask

_TAGGED = re.compile(r"resp_[0-9a-f]{16}([0-9a-f]{16})")
_MAX_ID_LENGTH = 1024


def new_response_id(instance_id: str) -> str:
    return f"resp_{secrets.token_hex(8)}{_tag(instance_id)}"


def with_id(body: Body, response_id: str) -> Body:
    """Give the response this id, unless the client chose one."""
    return body if "request_id" in body.fields else body.edited(request_id=response_id)


async def find_holder(context: GatewayContext, response_id: str) -> str | None:
    if len(response_id) > _MAX_ID_LENGTH:
        return None
    call = Call("GET", f"/v1/responses/{quote(response_id, safe='', errors='replace')}")

    async def holds(instance_id: str) -> bool:
        try:
            async with asyncio.timeout(context.control.timings.silence_timeout):
                return (await ask(context, instance_id, call)).status == 200
        except (InstanceLost, TimeoutError):
            return False

    instance_ids = [peer.id for peer in context.directory.peers() if peer.state != STARTING]
    tagged = _TAGGED.fullmatch(response_id)
    named = next((name for name in instance_ids if tagged and _tag(name) == tagged[1]), None)
    if named and await holds(named):
        return named
    found = await asyncio.gather(*map(holds, instance_ids))
    return instance_ids[found.index(True)] if any(found) else named


def _tag(instance_id: str) -> str:
    return hashlib.sha256(instance_id.encode()).hexdigest()[:16]
