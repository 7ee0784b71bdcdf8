"""Which modules import which, read from the source so that nothing has to run."""

import ast
import graphlib


def read_graph(*packages):
    """For each module in these folders, all that it imports, in functions too."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for package in packages
        for path in package.rglob("*.py")
    }
    known = {name.removesuffix(".__init__") for name in paths}
    return {
        name.removesuffix(".__init__"): set(_imports(path, name.split(".")[:-1], known))
        for name, path in paths.items()
    }


def _imports(path, package, known):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            origin = ".".join(filter(None, [*base, node.module]))
            for alias in node.names:
                module = f"{origin}.{alias.name}"
                yield module if module in known else origin


def within(module, *packages):
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def cycle(graph):
    """The modules of one cycle, or none."""
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return set()


def chains(graph, start, forbidden):
    """The shortest chain of imports from `start` to each forbidden module that it loads."""
    queue, seen, found = [[start]], {start}, []
    for chain in queue:
        module = chain[-1]
        if within(module, *forbidden):
            found.append(" -> ".join(chain))
        elif module in graph:
            parent = module.rpartition(".")[0]  # Its __init__ runs first.
            for name in sorted((graph[module] | {parent}) - seen):
                seen.add(name)
                queue.append([*chain, name])
    return found
