"""The words that people, JSON and metrics use for enum values: `ROLE_PREFILL` is "prefill"."""

from google.protobuf.descriptor import EnumDescriptor


def word(enum: EnumDescriptor, value: int) -> str:
    """The word for `value`, or its number if it comes from a newer release."""
    known = enum.values_by_number.get(value)
    return known.name.removeprefix(_prefix(enum)).lower() if known else str(value)


def words(enum: EnumDescriptor) -> dict[str, int]:
    """Every word of `enum` but "unspecified", with its value."""
    return {word(enum, value.number): value.number for value in enum.values if value.number}


def _prefix(enum: EnumDescriptor) -> str:
    return str(enum.values_by_number[0].name).removesuffix("UNSPECIFIED")
