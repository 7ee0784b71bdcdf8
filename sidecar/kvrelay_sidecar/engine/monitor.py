"""Polls the engine's health and its list of models."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NoReturn

import msgspec

from kvrelay.v1.cluster_pb2 import Model
from kvrelay.v1.types_pb2 import FEATURE_PACING
from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_core.replay import MIDDLEWARE
from kvrelay_sidecar.api.calls import InstanceLost
from kvrelay_sidecar.engine.client import EngineClient
from kvrelay_sidecar.engine.status import Instance

_STARTING_INTERVAL = 0.25
_MODELS_INTERVAL = 5.0


class _Cards(msgspec.Struct):
    data: list[dict[str, object]]


class Monitor:
    """Keeps one instance's status in step with what its engine answers."""

    def __init__(
        self,
        instance: Instance,
        engine: EngineClient,
        connector_config: ConnectorConfig | None,
        calibrate: Callable[[str], Awaitable[None]] | None = None,
    ) -> None:
        """`connector_config` is given for an engine that the sidecar did not start, so that the
        status can tell the operator how to start it.

        `calibrate` is given the model's name, before an engine that times its steps is ready.
        """
        self._calibrate = calibrate
        self._calibrated = ""
        """The incarnation for which that was last called."""
        self._instance = instance
        self._engine = engine
        self._no_connector = "the engine answers, but no connector has attached"
        if connector_config:
            self._no_connector += (
                f". Start it with --kv-transfer-config '{connector_config.kv_transfer_config()}', "
                f"--middleware {MIDDLEWARE}, and the cluster's token if there is one"
            )
        self._models_read = 0.0

    async def probe(self) -> NoReturn:
        instance = self._instance
        while True:
            # A failed probe changes nothing. `notice_silence` decides when too many have failed.
            untimed_model = ""
            with suppress(InstanceLost, TimeoutError):
                async with asyncio.timeout(instance.timings.silence_timeout):
                    untimed_model = await self._check()
            if untimed_model and self._calibrate:
                await self._calibrate(untimed_model)
                continue
            nearly_up = instance.engine and not instance.is_up
            # Probes are most of an idle instance's cost, and no request waits on their answer.
            interval = instance.timings.heartbeat_interval * (1 if self._engine.active_legs else 2)
            await instance.sleep(_STARTING_INTERVAL if nearly_up else interval)

    async def notice_silence(self) -> NoReturn:
        """Have the instance review its status when its engine's silence would time out."""
        instance = self._instance
        while True:
            left = instance.seconds_until_silent()
            interval = instance.timings.heartbeat_interval
            await instance.sleep(min(left, interval) if left > 0 else interval)
            instance.review()

    async def _check(self) -> str:
        """Returns the model's name if only calibration keeps the engine from being ready."""
        instance = self._instance
        attached = instance.engine
        health = await self._engine.get("/health")
        due = not instance.is_up or time.monotonic() - self._models_read > _MODELS_INTERVAL
        listing = await self._engine.get("/v1/models") if attached and due else None
        if instance.engine is not attached:
            return ""
        if health.status != 200:
            instance.not_serving(f"the engine's /health answers {health.status}")
        elif not attached:
            instance.not_serving(self._no_connector)
        elif listing is None:
            instance.serving(None)
        elif models := _models(listing.body):
            is_timed = self._calibrate and FEATURE_PACING in attached.features
            if is_timed and self._calibrated != attached.incarnation:
                self._calibrated = attached.incarnation
                instance.not_serving("the engine is being timed")
                return models[0].name
            self._models_read = time.monotonic()
            known = instance.status.models
            instance.serving(known if _comparable(models) == _comparable(known) else models)
        else:
            hint = ": set VLLM_API_KEY to its key" if listing.status == 401 else ""
            instance.not_serving(f"the engine's /v1/models lists nothing ({listing.status}){hint}")
        return ""


def _comparable(models: Sequence[Model]) -> list[dict[str, object]]:
    """The model cards without the fields that vLLM generates anew for each call."""
    stamps = dict.fromkeys(("created", "permission"))
    return [msgspec.json.decode(model.card_json) | stamps for model in models]


def _models(listing: bytes) -> list[Model]:
    try:
        cards = msgspec.json.decode(listing, type=_Cards).data
    except msgspec.DecodeError:
        return []
    return [
        Model(name=str(card.get("id")), card_json=msgspec.json.encode(card).decode())
        for card in cards
    ]
