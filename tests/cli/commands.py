"""`kvrelay` in the test's own process."""

import shlex

from typer.testing import CliRunner

from kvrelay_cli.main import app


def kvrelay(line, expect=0):
    result = CliRunner().invoke(app, shlex.split(line), prog_name="kvrelay", catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result.stderr if expect else result.stdout
