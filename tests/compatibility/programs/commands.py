"""Run `python -m kvrelay_cli` once for each line of input, and print its exit code and output.

A line is the JSON of the arguments and of extra variables. Each command runs in a fork of this
process, which saves the half second that starting takes. A watch gets Ctrl-C after its first line.
"""

import json
import multiprocessing
import os
import runpy
import signal
import sys

import typer

from kvrelay_cli.main import app

# Typer imports more when it first parses, which takes longer than most commands do.
typer.main.get_command(app).commands["status"].make_context("kvrelay", [])


def command(arguments, env, output):
    os.dup2(output, sys.stdout.fileno())
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(60)  # A command that hangs must not hang the test.
    sys.argv[1:] = arguments
    runpy.run_module("kvrelay_cli", run_name="__main__")


for line in sys.stdin:
    arguments, env = json.loads(line)
    reader, writer = os.pipe()
    child = multiprocessing.get_context("fork").Process(
        target=command, args=(arguments, env, writer)
    )
    child.start()
    os.close(writer)
    with os.fdopen(reader) as output:
        if "watch" in arguments:
            printed = output.readline()
            os.kill(child.pid, signal.SIGINT)
            output.read()
        else:
            printed = output.read()
    child.join()
    print(json.dumps([child.exitcode, printed]), flush=True)
