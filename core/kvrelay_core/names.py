"""The names that people, JSON and metrics use: `ROLE_PREFILL` is "prefill"."""

import re

from google.protobuf.descriptor import EnumDescriptor


def word(enum: EnumDescriptor, value: int) -> str:
    """The word for `value`, or its number if it comes from a newer release."""
    known = enum.values_by_number.get(value)
    return known.name.removeprefix(_prefix(enum)).lower() if known else str(value)


def words(enum: EnumDescriptor) -> dict[str, int]:
    """Every word of `enum` but "unspecified", with its value."""
    return {word(enum, value.number): value.number for value in enum.values if value.number}


def dp_instance_id(instance_id: str, dp_rank: int) -> str:
    """The instance that stands for one data-parallel rank of a sidecar's engine."""
    return f"{instance_id}/dp{dp_rank}" if dp_rank else instance_id


def sidecar_id(instance_id: str) -> str:
    """The id of the sidecar behind an instance, which is also that of its rank 0."""
    return re.sub(r"/dp[1-9][0-9]*\Z", "", instance_id)


def _prefix(enum: EnumDescriptor) -> str:
    return str(enum.values_by_number[0].name).removesuffix("UNSPECIFIED")
