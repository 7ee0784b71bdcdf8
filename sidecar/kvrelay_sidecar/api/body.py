"""Reads and edits a request's JSON without decoding the fields that it does not need."""

import json
import re
from array import array
from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import Any, Self

import msgspec
from msgspec import Raw

from kvrelay_sidecar.api.errors import ApiError

MAX_DEPTH = 128
MAX_LIST_ITEMS = 1 << 24
MAX_NODES = 1 << 20
"""The limit on objects, lists and keys together, which cost a parser far more than list items."""

_TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")
"""With these a client could choose which peer an engine connects to, so they are dropped."""
_TRUE = ("1", "on", "t", "true", "y", "yes")
_FIELDS = msgspec.json.Decoder(dict[str, Raw])
_COMPOUND = re.compile(rb"[\[{]")
_WINDOW_BYTES = 1 << 18
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class Body(msgspec.Struct, frozen=True):
    """A JSON object whose top-level fields stay as the bytes that the client wrote."""

    fields: Mapping[str, Raw]

    @classmethod
    def parse(cls, data: bytes) -> Self | None:
        """The body without its transfer parameters, or None if vLLM could not read it either."""
        _check_limits(data)
        fields = _fields(data)
        if fields is None:
            return None
        for name in _TRANSFER_FIELDS:
            fields.pop(name, None)
        extras = _fields(bytes(fields["vllm_xargs"])) if "vllm_xargs" in fields else None
        if extras and not extras.keys().isdisjoint(_TRANSFER_FIELDS):
            fields["vllm_xargs"] = Raw(cls(extras).edited(drop=_TRANSFER_FIELDS).encode())
        return cls(fields)

    def get(self, name: str) -> Any:
        """A field's decoded value, or None if it is absent."""
        if name not in self.fields:
            return None
        try:
            return msgspec.json.decode(self.fields[name])
        except (msgspec.DecodeError, UnicodeDecodeError):
            return _lenient(bytes(self.fields[name]))

    def integer(self, name: str) -> int | None:
        """A field's value as vLLM would coerce it, or None if it is absent or no integer."""
        if name not in self.fields:
            return None
        try:
            return msgspec.convert(self._scalar(name), int, strict=False)
        except (msgspec.ValidationError, UnicodeEncodeError):
            return None

    def flag(self, name: str) -> bool:
        """Whether vLLM would take the field as true."""
        value = self._scalar(name)
        return value.lower() in _TRUE if isinstance(value, str) else bool(value)

    def text(self, name: str) -> str:
        value = self._scalar(name)
        return value if isinstance(value, str) else ""

    def edited(self, *, drop: Collection[str] = (), **values: object) -> Self:
        """A copy without the fields in `drop`, and with `values` set."""
        fields = dict(self.fields)
        for name in fields.keys() & drop:
            del fields[name]
        for name, value in values.items():
            fields[name] = _raw(value)
        return type(self)(fields)

    def encode(self) -> bytes:
        return msgspec.json.encode(self.fields)

    def _scalar(self, name: str) -> Any:
        """As `get`, but None for a list or an object, which may be costly to decode."""
        raw = self.fields.get(name)
        return None if raw is None or _COMPOUND.match(raw) else self.get(name)


def _raw(value: object) -> Raw:
    return value if isinstance(value, Raw) else Raw(msgspec.json.encode(value))


def _fields(data: bytes) -> dict[str, Raw] | None:
    try:
        return _FIELDS.decode(data)
    except msgspec.ValidationError:
        return None
    except (msgspec.DecodeError, UnicodeDecodeError):
        # vLLM's parser also accepts NaN, lone surrogates and UTF-16. We must be able to read any
        # body that vLLM can, or it could carry transfer parameters past us.
        value = _lenient(data)
    if not isinstance(value, dict):
        return None
    return {
        name.encode(errors="replace").decode(): Raw(json.dumps(item, separators=(",", ":")))
        for name, item in value.items()
    }


def _lenient(data: bytes) -> Any:
    try:
        return json.loads(data)
    except ValueError:
        return None


def _check_limits(data: bytes) -> None:
    """Refuse a body that is too deep or too large before any parser recurses or allocates.

    The body is scanned a window at a time, looking only at the punctuation outside strings.
    """
    if len(data) < MAX_NODES and data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return
    if (encoding := json.detect_encoding(data)) != "utf-8":
        data = data.decode(encoding, errors="replace").encode()
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    in_string = False
    depth = items = nodes = 0
    for start in range(0, len(unescaped), _WINDOW_BYTES):
        window = unescaped[start : start + _WINDOW_BYTES].translate(None, _NOT_STRUCTURE)
        pieces = window.split(b'"')
        structure = b"".join(pieces[in_string::2])
        in_string ^= len(pieces) % 2 == 0
        steps = array("b", structure.translate(_DEPTH_STEPS, b",:"))
        if max(accumulate(steps, initial=depth)) > MAX_DEPTH:
            raise ApiError(400, f"The request is nested more than {MAX_DEPTH} levels deep.")
        depth += sum(steps)
        items += structure.count(b",")
        nodes += steps.count(1) + structure.count(b":")
        if items > MAX_LIST_ITEMS:
            raise ApiError(400, f"The request has more than {MAX_LIST_ITEMS} list items.")
        if nodes > MAX_NODES:
            raise ApiError(400, f"The request has more than {MAX_NODES} objects, lists and keys.")


def type_of(value: object) -> Any:
    """The "type" field of a tool, a tool choice or the like, or None if it is no object."""
    return value.get("type") if isinstance(value, dict) else None
