"""How a sidecar tells its engine to leave the experts to a pool of FFN workers."""

import os
from enum import StrEnum
from typing import Annotated, Self

import msgspec

from kvrelay_core.engine_config import DEFAULT_CONNECTOR_ADDRESS
from kvrelay_core.errors import SetupError

VARIABLE = "KVRELAY_EXPERTS_CONFIG"
"""Holds an `ExpertsConfig` as JSON. Without it, the plug-in does nothing."""
LOAD_FORMAT = "kvrelay_experts"
"""vLLM's `--load-format`. An engine that lacks the plug-in refuses this name at start-up."""

MAX_MICRO_BATCHES = 16

_Seconds = Annotated[float, msgspec.Meta(ge=0.1, le=3600)]


class Split(StrEnum):
    """Where a batch may be cut into micro-batches."""

    REQUEST = "request"
    TOKEN = "token"


class ExpertsConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The settings of the attention plug-in, in an engine whose experts are remote."""

    sidecar: str = DEFAULT_CONNECTOR_ADDRESS
    """The sidecar's ExpertService: `unix:PATH`, or a loopback `HOST:PORT`."""
    micro_batches: Annotated[int, msgspec.Meta(ge=1, le=MAX_MICRO_BATCHES)] = 1
    split_by: Split = Split.REQUEST
    timeout: _Seconds = 2.0
    """How long a worker may say nothing before its call is repeated on a replica."""
    deadline: _Seconds = 10.0
    """How long a call may find no worker that answers, before the engine's requests fail."""

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise SetupError(f"the settings for remote experts: {error}") from error

    @classmethod
    def from_env(cls) -> Self:
        return cls.parse(os.environ[VARIABLE])

    def for_sidecar(self, address: str) -> Self:
        return msgspec.structs.replace(self, sidecar=address)

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()
