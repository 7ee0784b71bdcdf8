"""Print, by category, the public surface of whichever kvrelay this process imports."""

import ast
import enum
import importlib
import inspect
import json
import pkgutil
import re
from importlib.util import find_spec
from pathlib import Path

import typer
from prometheus_client import CollectorRegistry

import kvrelay.client
import kvrelay.v1
from kvrelay_cli.main import app

LIGHT = ["kvrelay_core", "kvrelay_controlplane", "kvrelay_sidecar", "kvrelay_cli"]
HEAVY = ["kvrelay_connector", "kvrelay_experts"]
"""These import vLLM, which takes many seconds, so they are only read."""


def options(command, path):
    """Each command, and each of its parameters with everything that a script can depend on."""
    yield path
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        names = parameter.opts + parameter.secondary_opts
        if parameter in arguments:
            names = [f"argument {arguments.index(parameter) + 1}"]
        default = getattr(parameter.default, "value", parameter.default)
        if type(default) is float and default.is_integer():
            default = int(default)
        traits = [f"takes {0 if getattr(parameter, 'is_flag', False) else parameter.nargs} values"]
        traits += [] if parameter.required else [f"defaults to {default!r}"]
        traits += [f"reads {parameter.envvar}"] if parameter.envvar else []
        for choice in parameter.type_descriptor.choices or ():
            traits.append(f"accepts {getattr(choice, 'value', choice)}")
        yield from (f"{path} {name} {trait}" for name in names for trait in traits)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from options(subcommand, f"{path} {name}")


def signature(name, function):
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "" if parameter.kind is parameter.KEYWORD_ONLY else f" in place {place}"
        yield f"{name} takes {parameter.name}{where}"
        if parameter.default is not parameter.empty:
            yield f"{name}: {parameter.name} defaults to {parameter.default!r}"


def python_names():
    yield from signature("kvrelay.client.connect", kvrelay.client.connect)
    for name, member in vars(kvrelay.client.Client).items():
        if inspect.isfunction(member) and not re.match(r"_[a-z]", name):
            yield from signature(f"kvrelay.client.Client.{name}", member)
    yield from (f"kvrelay.v1.{name}" for name in vars(kvrelay.v1) if name.isupper())
    yield f"kvrelay.v1.LEADER_TRAILER is {kvrelay.v1.LEADER_TRAILER}"
    for module in modules("kvrelay.v1"):
        for name, value in vars(module).items():
            if not name.startswith("_") and not inspect.ismodule(value):
                yield f"{module.__name__}.{name}"
    connector = ast.parse((folder("kvrelay_connector") / "connector.py").read_text())
    if "KvRelayConnector" in (getattr(node, "name", "") for node in connector.body):
        yield "kvrelay_connector.connector.KvRelayConnector"


def ffn_metrics():
    """A worker cannot start without a model, so its metrics are built here without the worker."""
    module = importlib.import_module("kvrelay_experts.worker.metrics")
    classes = [kind for _, kind in inspect.getmembers(module, inspect.isclass)]
    (metrics,) = (kind() for kind in classes if kind.__module__ == module.__name__)
    (registry,) = (each for each in vars(metrics).values() if isinstance(each, CollectorRegistry))
    for family in registry.collect():
        if family.name.startswith("kvrelay"):
            name = family.name + "_total" * (family.type == "counter")
            labels = {label for sample in family.samples for label in sample.labels} - {"le"}
            yield f"{name} is a {family.type}"
            yield f"{name} has the labels {sorted(labels)}"


def strings():
    """Every string that the source spells out, and every one that a constant or an enum holds."""
    for package in LIGHT + HEAVY:
        for path in folder(package).rglob("*.py"):
            nodes = ast.walk(ast.parse(path.read_text()))
            yield from (node.value for node in nodes if isinstance(node, ast.Constant))
    for module in (module for package in LIGHT for module in modules(package)):
        for value in vars(module).values():
            if isinstance(value, enum.EnumType):
                yield from (member.value for member in value)
            else:
                yield from value if isinstance(value, tuple) else [value]


def folder(package):
    return Path(find_spec(package).origin).parent


def modules(package):
    for found in pkgutil.walk_packages([str(folder(package))], f"{package}."):
        if not found.name.endswith("__main__"):
            yield importlib.import_module(found.name)


words = {each for each in strings() if isinstance(each, str) and re.fullmatch(r"[\w./-]+", each)}
surface = {
    "options": list(options(typer.main.get_command(app), "kvrelay")),
    "python names": list(python_names()),
    "metrics": list(ffn_metrics()),
    "words": sorted(words),
}
print(json.dumps(surface))
