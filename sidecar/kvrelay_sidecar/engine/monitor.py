"""Asks the engine how it is, and what it serves."""

import asyncio
import time
from contextlib import suppress
from typing import NoReturn

import msgspec

from kvrelay.v1.cluster_pb2 import Model
from kvrelay_sidecar.engine.client import EngineClient
from kvrelay_sidecar.engine.instance import Instance
from kvrelay_sidecar.wire import InstanceLost

_STARTING_INTERVAL = 0.25
_MODELS_INTERVAL = 5.0


class _Cards(msgspec.Struct):
    data: list[dict[str, object]]


class Monitor:
    def __init__(self, instance: Instance, engine: EngineClient, transfer_config: str) -> None:
        self._instance = instance
        self._engine = engine
        self._transfer_config = transfer_config
        self._models_read = 0.0

    async def probe(self) -> NoReturn:
        instance = self._instance
        while True:
            instance.check_due.clear()
            # No answer changes nothing here: `notice_silence` decides when it has been too long.
            with suppress(InstanceLost, TimeoutError):
                async with asyncio.timeout(instance.pulse.silence_timeout):
                    await self._check()
            nearly_up = instance.engine and not instance.is_up
            interval = instance.pulse.heartbeat_interval
            with suppress(TimeoutError):
                async with asyncio.timeout(_STARTING_INTERVAL if nearly_up else interval):
                    await instance.check_due.wait()

    async def notice_silence(self) -> NoReturn:
        instance = self._instance
        while True:
            left = instance.seconds_until_silent()
            interval = instance.pulse.heartbeat_interval
            await asyncio.sleep(min(left, interval) if left > 0 else interval)
            instance.review()

    async def _check(self) -> None:
        instance = self._instance
        life = instance.engine
        health = await self._engine.get("/health")
        due = not instance.is_up or time.monotonic() - self._models_read > _MODELS_INTERVAL
        listing = await self._engine.get("/v1/models") if life and due else None
        if instance.engine is not life:
            return
        if health.status != 200:
            instance.not_serving(f"the engine's /health answers {health.status}")
        elif not life:
            instance.not_serving(
                "the engine answers, but no connector has attached. Start it with "
                f"--kv-transfer-config '{self._transfer_config}' and the cluster's token"
            )
        elif listing is None:
            instance.serving(None)
        elif models := _models(listing.body):
            self._models_read = time.monotonic()
            known = instance.status.models
            # vLLM stamps its cards anew on each call, which is no news for the cluster.
            same = instance.is_up and [m.name for m in models] == [m.name for m in known]
            instance.serving(None if same else models)
        else:
            hint = ": set VLLM_API_KEY to its key" if listing.status == 401 else ""
            instance.not_serving(f"the engine's /v1/models lists nothing ({listing.status}){hint}")


def _models(listing: bytes) -> list[Model]:
    try:
        cards = msgspec.json.decode(listing, type=_Cards).data
    except msgspec.DecodeError:
        return []
    return [
        Model(name=str(card.get("id")), card_json=msgspec.json.encode(card).decode())
        for card in cards
    ]
