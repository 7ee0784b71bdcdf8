"""What the admin commands share: their options, their connection and their exit codes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Annotated, Any, NoReturn

import grpc
import typer

from kvrelay.client import Client, connect
from kvrelay_cli import options
from kvrelay_cli.options import option
from kvrelay_cli.output import printable
from kvrelay_core.address import Address
from kvrelay_core.credentials import ADMIN_TOKEN, MutualTls, Token
from kvrelay_core.errors import SetupError

Control = Annotated[
    str, option("control", "The control planes. Their leader is asked.", "HOST:PORT[,...]")
]
Json = Annotated[bool, option("json", "Print JSON.")]
Limit = Annotated[int | None, option("limit", "List at most this many.", min=1)]
ModelFilter = Annotated[str, option("model", "Only those of this model.")]


class Exit(IntEnum):
    """The exit codes, which are public and are listed in the docs."""

    ERROR = 1
    INVALID = 2
    UNREACHABLE = 3
    NOT_FOUND = 4
    REFUSED = 5
    WRONG_STATE = 6
    TIMED_OUT = 7
    UNSOUND = 8


_EXITS = {
    grpc.StatusCode.INVALID_ARGUMENT: Exit.INVALID,
    grpc.StatusCode.UNAVAILABLE: Exit.UNREACHABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED: Exit.UNREACHABLE,
    grpc.StatusCode.NOT_FOUND: Exit.NOT_FOUND,
    grpc.StatusCode.UNAUTHENTICATED: Exit.REFUSED,
    grpc.StatusCode.PERMISSION_DENIED: Exit.REFUSED,
    grpc.StatusCode.FAILED_PRECONDITION: Exit.WRONG_STATE,
}


def fail(code: Exit, message: str) -> NoReturn:
    print(f"kvrelay: {printable(message)}", file=sys.stderr)
    raise typer.Exit(code)


def parse_word(known: dict[str, int], text: str) -> int:
    if text not in known:
        raise typer.BadParameter(f"{text!r} is not one of {', '.join(known)}")
    return known[text]


def choice_of(known: dict[str, int]) -> dict[str, Any]:
    """The settings of an option or argument that takes one of these words, and gives its value."""
    return {
        "parser": lambda text: parse_word(known, text),
        "autocompletion": lambda: list(known),
        "metavar": "|".join(known),
    }


def dial(*addresses: Address) -> Client:
    """A client with the credentials in the environment."""
    tls = MutualTls.from_env()
    token = Token.from_env(ADMIN_TOKEN).value
    credentials = tls.grpc_client() if tls else None
    return connect(list(map(str, addresses)), token=token, credentials=credentials)


@contextmanager
def connected(control: str) -> Iterator[Client]:
    """A client of the control plane. A call that fails ends the command."""
    try:
        addresses = options.addresses(control)
    except SetupError as error:
        fail(Exit.INVALID, f"--control: {error}")
    try:
        with dial(*addresses) as client:
            yield client
    except grpc.RpcError as error:
        code = _EXITS.get(error.code(), Exit.ERROR)
        details = error.details() or error.code().name
        if code is Exit.UNREACHABLE:
            fail(code, f"no answer from a control plane at {control}: {details}")
        if code is Exit.REFUSED:
            fail(code, f"{details}. It can also come from {ADMIN_TOKEN}_FILE")
        fail(code, details)
