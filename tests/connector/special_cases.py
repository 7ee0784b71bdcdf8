"""Finds the places where vLLM treats a KV connector by its name, its role or its parameters."""

import ast
import re
from collections import Counter

_ATTRIBUTES = {"has_connector", "connector_names", "is_kv_consumer", "is_kv_producer", "kv_role"}
_STRING = re.compile(r"[A-Z]\w*Connector(V1)?|do_remote_\w+|kv_(producer|consumer|both)")
_MIGHT_MATCH = re.compile(r"Connector|_connector|connector_names|kv_role|is_kv_|do_remote_")
# These are the connectors themselves, their registry, and connectors for other things than KV.
_ELSEWHERE = re.compile(
    r"distributed/(kv_transfer/kv_connector/(factory|v1/(?!base\.py))|ec_transfer/)"
    r"|config/(kv|ec)_transfer\.py"
)


def special_cases(package):
    """How often each function mentions such a thing, by `file:function`."""
    found = Counter()
    for path in package.rglob("*.py"):
        file = path.relative_to(package).as_posix()
        if not _ELSEWHERE.match(file) and _MIGHT_MATCH.search(text := path.read_text()):
            found.update(f"{file}:{scope}" for scope in _mentions(ast.parse(text), "<module>"))
    return found


def _mentions(node, scope):
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            scope = name
        case ast.Assign(targets=[ast.Name(id="__all__")]):
            return
        case ast.Attribute(attr=name) if name in _ATTRIBUTES:
            yield scope
        case ast.Constant(value=str(text)) if _STRING.fullmatch(text):
            yield scope
        case ast.Compare(left=ast.Attribute(attr="kv_connector"), ops=[operator, *_]):
            if not isinstance(operator, ast.Is | ast.IsNot):
                yield scope
    for child in ast.iter_child_nodes(node):
        yield from _mentions(child, scope)
