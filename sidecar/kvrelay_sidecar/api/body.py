"""Reads and edits a request's JSON without decoding the fields that it does not need."""

import json
import re
from array import array
from collections.abc import Collection, Mapping
from itertools import accumulate, compress
from operator import countOf, not_
from typing import Any, Self

import msgspec
from msgspec import Raw

from kvrelay_sidecar.api.errors import ApiError

MAX_DEPTH = 128
MAX_FIELDS = 1 << 16
MAX_LIST_ITEMS = 1 << 24
MAX_NODES = 1 << 20
"""The limit on objects, lists and keys together, which cost a parser far more than list items."""
HEAVY_VALUES = 100_000
"""A body is *heavy* with more list items than this, apart from a prompt's token ids, or with more
objects, lists and keys. vLLM validates each value in Python, and serves nobody else meanwhile."""
MAX_LENIENT_BYTES = 1 << 20
"""The limit on a body that only Python's own parser can read, which stops all other threads."""
MAX_XARGS_BYTES = 1 << 20
_MAX_DECODED_BYTES = 64 << 10
_UNDECODED = object()
"""Stands for a long list or object in a heavy body, which could take seconds to decode."""

ANY_TOKEN_IDS = re.compile(rb"[\[\s]{1,256}+\d")
"""Matches a prompt of token ids, or a list of such prompts."""

_TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")
"""With these a client could choose which peer an engine connects to, so they are dropped."""
_TRUE = ("1", "on", "t", "true", "y", "yes")
_FIELDS = msgspec.json.Decoder(dict[str, Raw])
_COMPOUND = re.compile(rb"[\[{]")
_WINDOW_BYTES = 1 << 18
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}:", b"\x01\x01\xff\xff\x00")


class Body(msgspec.Struct, frozen=True):
    """A JSON object whose top-level fields stay as the bytes that the client wrote."""

    fields: Mapping[str, Raw]
    is_heavy: bool = False

    @classmethod
    def parse(cls, data: bytes) -> Self | None:
        """The body without its transfer parameters, or None if vLLM could not read it either."""
        data = _as_utf8(data)
        items, nodes = _count_values(data)
        fields = _fields(data)
        if fields is None:
            return None
        for name in _TRANSFER_FIELDS:
            fields.pop(name, None)
        if items > HEAVY_VALUES:
            items -= _count_token_ids(bytes(fields.get("prompt", b"")))
        if len(fields.get("vllm_xargs", b"")) > MAX_XARGS_BYTES:
            raise ApiError(400, f"vllm_xargs is longer than {MAX_XARGS_BYTES} bytes.")
        extras = _fields(bytes(fields["vllm_xargs"])) if "vllm_xargs" in fields else None
        if extras and not extras.keys().isdisjoint(_TRANSFER_FIELDS):
            fields["vllm_xargs"] = Raw(cls(extras).edited(drop=_TRANSFER_FIELDS).encode())
        return cls(fields, max(items, nodes) > HEAVY_VALUES)

    def get(self, name: str) -> Any:
        """A field's decoded value, or None if it is absent."""
        if name not in self.fields:
            return None
        raw = self.fields[name]
        if self.is_heavy and len(raw) > _MAX_DECODED_BYTES and _COMPOUND.match(raw):
            return _UNDECODED
        try:
            return msgspec.json.decode(raw)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return _lenient(bytes(raw))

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
        return type(self)(fields, self.is_heavy)

    @property
    def size(self) -> int:
        return sum(map(len, self.fields.values()))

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
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if len(data) > MAX_LENIENT_BYTES:
            rule = f"A body of over {MAX_LENIENT_BYTES} bytes must be strict JSON, with no NaN"
            raise ApiError(400, f"{rule}, Infinity or half a surrogate pair: {error}.") from None
    # vLLM's parser also accepts NaN and lone surrogates. We must be able to read any body that we
    # pass on, or it could carry transfer parameters past us.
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


def _as_utf8(data: bytes) -> bytes:
    """Like vLLM's parser, accept a byte order mark, UTF-16 and UTF-32."""
    if (encoding := json.detect_encoding(data)) == "utf-8":
        return data
    return data.decode(encoding, errors="replace").encode()


def _count_token_ids(prompt: bytes) -> int:
    """The commas of a prompt that holds nothing but token ids, or else 0."""
    return 0 if prompt.translate(None, b"0123456789,[] \t\r\n") else prompt.count(b",")


def _count_values(data: bytes) -> tuple[int, int]:
    """Count a body's list items and its nodes, and refuse it before any parser recurses too deep
    or allocates too much. Both counts are 0 for a body that is too short to matter.

    The body is scanned a window at a time, looking only at the punctuation outside strings.
    """
    if len(data) < 2 * HEAVY_VALUES and data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return 0, 0
    in_string, escape = False, b""
    depth = fields = items = nodes = 0
    for start in range(0, len(data), _WINDOW_BYTES):
        window = (escape + data[start : start + _WINDOW_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" * window.endswith(b"\\")
        pieces = window.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE).split(b'"')
        structure = b"".join(pieces[in_string::2])
        in_string ^= len(pieces) % 2 == 0
        steps = array("b", structure.translate(_DEPTH_STEPS, b","))
        if max(accumulate(steps, initial=depth)) > MAX_DEPTH:
            raise ApiError(400, f"The request is nested more than {MAX_DEPTH} levels deep.")
        # A colon is a step of zero, and one at depth 1 belongs to a top-level field.
        fields += countOf(compress(accumulate(steps, initial=depth), map(not_, steps)), 1)
        depth += sum(steps)
        items += structure.count(b",")
        nodes += steps.count(1) + structure.count(b":")
        if fields > MAX_FIELDS:
            raise ApiError(400, f"The request has more than {MAX_FIELDS} top-level fields.")
        if items > MAX_LIST_ITEMS:
            raise ApiError(400, f"The request has more than {MAX_LIST_ITEMS} list items.")
        if nodes > MAX_NODES:
            raise ApiError(400, f"The request has more than {MAX_NODES} objects, lists and keys.")
    return items, nodes


def type_of(value: object) -> Any:
    """The "type" field of a tool, a tool choice or the like, or None if it is no object."""
    return value.get("type") if isinstance(value, dict) else None
