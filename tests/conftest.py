"""A test skips when an outside program is missing. CI installs them all, so there a skip fails.

Only a GPU cannot be installed.
"""

import os

import pytest

FORBID_SKIPS = "KVRELAY_TESTS_FORBID_SKIPS"


def _fail_if_skipped(report):
    excused = hasattr(report, "wasxfail") or "gpu" in getattr(report, "keywords", ())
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
