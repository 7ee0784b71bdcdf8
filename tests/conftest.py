"""Which tests run in which environment, and which of them may skip.

`.venv` runs all but `tests/newest`. An environment with the makers' vLLM, such as `.venv-newest`,
runs that folder and the tests marked `every_release`. With `every_release(matrix=True)`, a test is
left to the matrix there.

A test skips when an outside program is missing. CI installs them all, so there a skip fails.
Only a GPU and a model's trained weights cannot be installed.
"""

import os
from pathlib import Path

import pytest

from tests.engines.builds import CPU_BUILD

FORBID_SKIPS = "KVRELAY_TESTS_FORBID_SKIPS"
MAY_SKIP = {"gpu", "trained"}
NEWEST = Path(__file__).with_name("newest")

collect_ignore = [NEWEST.name] if CPU_BUILD else []


@pytest.hookimpl(tryfirst=True)  # Before -m looks at the marks.
def pytest_collection_modifyitems(config, items):
    def belongs(item):
        marked = any(map(item.get_closest_marker, ("every_release", "gpu")))
        return CPU_BUILD or marked or NEWEST in item.path.parents

    for item in items:
        mark = item.get_closest_marker("every_release")
        if mark and mark.kwargs.get("matrix") and not CPU_BUILD:
            item.add_marker("matrix")
    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


def _fail_if_skipped(report):
    excused = hasattr(report, "wasxfail") or MAY_SKIP & set(getattr(report, "keywords", ()))
    if report.skipped and not excused and os.environ.get(FORBID_SKIPS):
        report.outcome = "failed"
        report.longrepr = f"{FORBID_SKIPS} is set, and this skipped: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))
