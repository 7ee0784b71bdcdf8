"""Finds out by introspection what an untested release of vLLM lacks of all that kvrelay uses.

That shows a name that is gone and a hook that has changed its parameters. It cannot show a change
of meaning behind an unchanged name, which is what `kvrelay check` is for.
"""

import dis
import inspect
import itertools
import pkgutil
from collections.abc import Iterator, Mapping


def missing_names(surface: Mapping[str, str]) -> Iterator[str]:
    """`surface` gives the names that are used of each `module` or `module:Class`."""
    for path, names in surface.items():
        dotted = path.replace(":", ".")
        try:
            owner = pkgutil.resolve_name(path if ":" in path else f"{path}:")
        except (ImportError, AttributeError):
            yield dotted
        else:
            yield from (f"{dotted}.{name}" for name in names.split() if not has(owner, name))


def has(owner: object, name: str) -> bool:
    """Whether a module or a class has this name, or the instances of that class will."""
    return hasattr(owner, name) or any(
        name in inspect.get_annotations(base) or name in _assigned_on_construction(base)
        for base in getattr(owner, "__mro__", ())
    )


def changed_hooks(connector: type, *bases: type) -> Iterator[str]:
    """The hooks that vLLM's `bases` would no longer call, or would call in vain."""
    for name in sorted(getattr(connector, "__abstractmethods__", ())):
        yield f"a new hook, {name}, which every connector must have"
    for name in _hooks(connector, bases):
        base = next((base for base in bases if hasattr(base, name)), None)
        if base is None:
            yield f"the hook {name}"
        elif not _can_stand_for(getattr(connector, name), getattr(base, name)):
            yield f"the hook {name} in its tested form"


def _assigned_on_construction(cls: type) -> set[str]:
    methods = (inspect.unwrap(getattr(cls, name, object)) for name in ("__init__", "__post_init__"))
    code = itertools.chain(*map(dis.get_instructions, filter(inspect.isfunction, methods)))
    return {instruction.argval for instruction in code if instruction.opname == "STORE_ATTR"}


def _hooks(connector: type, bases: tuple[type, ...]) -> list[str]:
    """The public members that kvrelay defines. Each is there only for vLLM to call."""
    ours = set(connector.__mro__).difference(*(base.__mro__ for base in bases))
    return sorted({name for cls in ours for name in vars(cls) if not name.startswith("_")})


def _can_stand_for(ours: object, theirs: object) -> bool:
    """Whether ours takes every argument that theirs does, and needs no other."""
    if not (callable(ours) and callable(theirs)):
        return callable(ours) == callable(theirs)  # A property must have stayed one.
    parameters = inspect.signature(theirs).parameters.values()
    positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    by_keyword = {p.name: p for p in parameters if p.kind == p.KEYWORD_ONLY}
    try:
        inspect.signature(ours).bind(*positional, **by_keyword)
    except TypeError:
        return False
    return True
