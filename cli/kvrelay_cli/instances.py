"""`kvrelay instances`."""

import time
from itertools import islice
from typing import Annotated

import grpc
import typer

from kvrelay.client import Client
from kvrelay.v1 import types_pb2
from kvrelay.v1.admin_pb2 import Instance, InstanceFilter, RoleSource
from kvrelay.v1.types_pb2 import InstanceState, Role
from kvrelay_cli import output
from kvrelay_cli.admin import Control, Exit, Json, Limit, ModelFilter, choice_of, connected, fail
from kvrelay_cli.options import DEFAULT_CONTROL, duration_option, option
from kvrelay_core.names import word, words
from kvrelay_core.timing import seconds

app = typer.Typer(help="Inspect, drain and reassign instances.", no_args_is_help=True)

Id = Annotated[str, typer.Argument(help="The instance.")]
RoleFilter = Annotated[
    Role.ValueType | None, option("role", "Only this role.", **choice_of(words(Role.DESCRIPTOR)))
]
StateFilter = Annotated[
    InstanceState.ValueType | None,
    option("state", "Only this state.", **choice_of(words(InstanceState.DESCRIPTOR))),
]

_DRAIN_POLL_SECONDS = 0.2
# An FFN worker is a different program, so no instance can change to or from that role.
_SETTABLE = {k: v for k, v in words(Role.DESCRIPTOR).items() if v != types_pb2.ROLE_FFN}


@app.command("list")
def list_(
    role: RoleFilter = None,
    state: StateFilter = None,
    model: ModelFilter = "",
    limit: Limit = None,
    control: Control = DEFAULT_CONTROL,
    json: Json = False,
) -> None:
    """List instances, by id."""
    which = _filter("", role, state, model)
    with connected(control) as client:
        instances = list(islice(client.instances(which), limit))
    if json:
        output.print_json(instances)
        return
    headings = ("ID", "ROLE", "STATE", "ACTIVE", "PINNED", "FREE", "URL", "MODEL", "DETAIL")
    rows = [
        (*_headline(i), i.active_requests, i.pinned_blocks, i.free_blocks, i.url, i.model, i.detail)
        for i in instances
    ]
    output.print_table(headings, rows)


@app.command()
def get(id: Id, control: Control = DEFAULT_CONTROL, json: Json = False) -> None:
    """Show one instance and its engine."""
    with connected(control) as client:
        instance = client.instance(id)
    if json:
        output.print_json(instance)
        return
    fields: dict[str, output.Cell] = dict(
        zip(("id", "role", "state"), _headline(instance), strict=True)
    )
    source = instance.role_source
    fields |= {
        "role set by": word(RoleSource.DESCRIPTOR, source) if source else "",
        "detail": instance.detail,
        "model": instance.model,
        "url": instance.url,
        "active requests": instance.active_requests,
        "engine pid": str(instance.engine_pid or ""),
    }
    if instance.HasField("engine"):
        engine = instance.engine
        fields |= {
            "incarnation": engine.incarnation,
            "blocks": f"{engine.total_blocks:,} of {engine.block_size} tokens: "
            f"{instance.free_blocks:,} free, {instance.pinned_blocks:,} pinned",
            "transports": ", ".join(engine.transports),
            "kv listeners": ", ".join(rank.address for rank in engine.ranks),
            "fingerprint": " ".join(f"{k}={v}" for k, v in sorted(engine.fingerprint.items())),
        }
    output.print_fields(fields)


@app.command()
def watch(
    id: Annotated[str, typer.Argument(help="Only this instance.")] = "",
    role: RoleFilter = None,
    state: StateFilter = None,
    model: ModelFilter = "",
    control: Control = DEFAULT_CONTROL,
    json: Json = False,
) -> None:
    """Print the instances, then each change of state or role."""
    which = _filter(id, role, state, model)
    with connected(control) as client:
        for change in client.watch_instances(which):
            instance = change.instance
            if json:
                output.print_json_line(output.as_json(instance) | {"removed": change.removed})
            elif change.removed:
                output.print_line(time.strftime("%X"), instance.id, "left the cluster")
            else:
                output.print_line(time.strftime("%X"), *_headline(instance), instance.detail)


@app.command()
def drain(
    id: Id,
    wait: Annotated[bool, option("wait", "Return once nothing runs or is pinned there.")] = False,
    timeout: Annotated[float, duration_option("timeout", "The longest to wait.")] = 600,
    control: Control = DEFAULT_CONTROL,
    json: Json = False,
) -> None:
    """Give an instance no new work, and let it finish what it has."""
    with connected(control) as client:
        instance = client.drain(id)
        _print(_wait_until_drained(client, instance, timeout) if wait else instance, json)


@app.command()
def resume(id: Id, control: Control = DEFAULT_CONTROL, json: Json = False) -> None:
    """Undo a drain or an eviction."""
    with connected(control) as client:
        _print(client.resume(id), json)


@app.command()
def evict(id: Id, control: Control = DEFAULT_CONTROL, json: Json = False) -> None:
    """Move an instance's work elsewhere at once, and give it no more."""
    with connected(control) as client:
        _print(client.evict(id), json)


@app.command()
def set_role(
    id: Id,
    role: Annotated[Role.ValueType, typer.Argument(help="Its new role.", **choice_of(_SETTABLE))],
    control: Control = DEFAULT_CONTROL,
    json: Json = False,
) -> None:
    """Change the work that an instance is given. Its model stays loaded."""
    with connected(control) as client:
        _print(client.set_role(id, role), json)


@app.command()
def clear_role(id: Id, control: Control = DEFAULT_CONTROL, json: Json = False) -> None:
    """Undo set-role: the instance has the role that it started with, and may be rebalanced."""
    with connected(control) as client:
        _print(client.clear_role(id), json)


def _filter(id: str, role: RoleFilter, state: StateFilter, model: str) -> InstanceFilter:
    role, state = role or types_pb2.ROLE_UNSPECIFIED, state or types_pb2.INSTANCE_STATE_UNSPECIFIED
    return InstanceFilter(id=id, role=role, state=state, model=model)


def _wait_until_drained(client: Client, instance: Instance, timeout: float) -> Instance:
    # This polls, because a watch that opened just after the instance had left would never report.
    deadline = time.monotonic() + timeout
    while instance.state != types_pb2.INSTANCE_STATE_DRAINED:
        if instance.state in (types_pb2.INSTANCE_STATE_READY, types_pb2.INSTANCE_STATE_EVICTED):
            now = word(InstanceState.DESCRIPTOR, instance.state)
            fail(Exit.WRONG_STATE, f"{instance.id} is {now}, and no longer draining")
        if time.monotonic() >= deadline:
            fail(
                Exit.TIMED_OUT,
                f"{instance.id} has not drained after {timeout:g} s: it has "
                f"{instance.active_requests} requests and {instance.pinned_blocks} pinned blocks",
            )
        time.sleep(_DRAIN_POLL_SECONDS)
        try:
            instance = client.instance(instance.id)
        except grpc.RpcError as error:
            if error.code() is not grpc.StatusCode.NOT_FOUND:
                raise
            if not _has_new_leader(client):
                fail(Exit.NOT_FOUND, f"{instance.id} left the cluster before it was seen drained")
    return instance


def _has_new_leader(client: Client) -> bool:
    """Whether the leader is so new that some sidecars may not have joined it yet."""
    status = client.status()
    return bool(status.term) and seconds(status.uptime) < seconds(client.policy().silence_timeout)


def _headline(instance: Instance) -> tuple[output.Cell, ...]:
    role = word(Role.DESCRIPTOR, instance.role)
    if instance.resting and instance.state == types_pb2.INSTANCE_STATE_READY:
        return instance.id, role, output.styled("resting")
    return instance.id, role, output.state(InstanceState.DESCRIPTOR, instance.state)


def _print(instance: Instance, json: bool) -> None:
    if json:
        output.print_json(instance)
    else:
        output.print_line(*_headline(instance), instance.detail)
