"""Serves an aiohttp application with the settings that every kvrelay listener has."""

import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web

_SHUTDOWN_SECONDS = 0.5


@asynccontextmanager
async def http_listener(
    app: web.Application,
    listening: socket.socket,
    tls: ssl.SSLContext | None = None,
    idle_timeout: float = 30.0,
    **limits: Any,
) -> AsyncIterator[web.SockSite]:
    """The `idle_timeout` also limits the time for sending a request's headers. `limits` are
    aiohttp's on their size."""
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        keepalive_timeout=idle_timeout,
        shutdown_timeout=_SHUTDOWN_SECONDS,
        # Like vLLM, we decompress nothing, so a small body cannot turn into a huge one.
        auto_decompress=False,
        **limits,
    )
    await runner.setup()
    try:
        site = web.SockSite(runner, listening, ssl_context=tls, backlog=1024)
        await site.start()
        yield site
    finally:
        await runner.cleanup()
