"""Serve a fixed set of files under a secret URL prefix, on loopback or on the local network."""

import asyncio
import io
import ipaddress
import secrets
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from aiohttp import web

from ..errors import TumambaError, format_parameter

Files = dict[str, Path | bytes]
"""File contents by URL path, relative to the page."""
RequestHandler = Callable[[web.Request], Awaitable[web.StreamResponse]]

STATIC_DIRECTORY = Path(__file__).with_name("static")
LOOPBACK = "127.0.0.1"
CERTIFICATE_LIFETIME = timedelta(days=30)
# Not `mimetypes`, which on Windows reads the registry and can call JavaScript text/plain.
CONTENT_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".wasm": "application/wasm",
}
HEADERS = {
    # Cross-origin isolation enables WebAssembly threads and the precise timer.
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Embedder-Policy": "require-corp",
    # The pages contact no other host. Emscripten's bindings need eval.
    "Content-Security-Policy": "default-src 'self' blob: data:; script-src 'self' blob: 'unsafe-eval'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def get_page_files(page: str) -> Files:
    """Return the shared static files and those of `page`, "bench" or "demo", whose HTML is index.html."""
    paths = [*STATIC_DIRECTORY.glob("*.*"), *(STATIC_DIRECTORY / page).glob("*.*")]
    return {path.name: path for path in paths}


@contextmanager
def serve_files(
    files: Files, port: int = 0, lan: bool = False, api_handler: RequestHandler | None = None
) -> Iterator[list[str]]:
    """Serve files from a background thread. Any other path, or a wrong token, is refused.

    Args:
        files: The allow list. The caller may change it while the server runs.
        port: The TCP port; 0 selects a free one.
        lan: Listen on the private network addresses instead of loopback, with a new self-signed
            certificate, because the camera and WebGPU need a secure context.
        api_handler: Handles GET and POST requests for the path "api".

    Yields:
        The page's URL on each address, most likely to be reachable first.
    """
    token = secrets.token_urlsafe(16)

    async def handle_request(request: web.Request) -> web.StreamResponse:
        request_token, _, name = request.path[1:].partition("/")
        if not secrets.compare_digest(request_token.encode(errors="replace"), token.encode()):
            raise web.HTTPForbidden(text="Open the full URL that tumamba printed.")
        if request.path == f"/{token}":
            raise web.HTTPFound(f"/{token}/")
        if name == "api" and api_handler:
            return await api_handler(request)
        if request.method != "GET":
            raise web.HTTPMethodNotAllowed(request.method, ["GET"])
        name = name or "index.html"
        if (content := files.get(name)) is None:
            raise web.HTTPNotFound()
        headers = HEADERS | {"Content-Type": CONTENT_TYPES.get(Path(name).suffix, "application/octet-stream")}
        if isinstance(content, bytes):
            return web.Response(body=content, headers=headers)
        return web.FileResponse(content, headers=headers)

    addresses = list_lan_addresses() if lan else [LOOPBACK]
    ssl_context = _create_ssl_context(addresses) if lan else None
    application = web.Application()
    for method in ("GET", "POST"):
        application.router.add_route(method, "/{path:.*}", handle_request)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.5)

    with ExitStack() as stack:
        listeners = []
        for address in addresses:
            listeners.append(stack.enter_context(_listen(address, port)))
            port = listeners[0].getsockname()[1]
        loop = stack.enter_context(_run_event_loop())

        def run_coroutine(coroutine: Coroutine[Any, Any, None]) -> None:
            asyncio.run_coroutine_threadsafe(coroutine, loop).result()

        run_coroutine(runner.setup())
        stack.callback(lambda: run_coroutine(runner.cleanup()))
        for listener in listeners:
            run_coroutine(web.SockSite(runner, listener, ssl_context=ssl_context).start())
        yield [f"{'https' if lan else 'http'}://{address}:{port}/{token}/" for address in addresses]


def list_lan_addresses() -> list[str]:
    """Return this machine's private IPv4 addresses, most likely to be on a phone's network first."""
    import ifaddr

    texts = {str(entry.ip) for adapter in ifaddr.get_adapters() for entry in adapter.ips if entry.is_IPv4}
    addresses = [
        str(address)
        for address in map(ipaddress.ip_address, texts)
        if not (address.is_global or address.is_loopback or address.is_link_local)
    ]
    if not addresses:
        raise TumambaError(
            f"{format_parameter('lan')} needs a private IPv4 address, and this machine has none. "
            "Connect it to the phone's Wi-Fi network."
        )
    # Home networks use 192.168, and container bridges use 172.
    return sorted(addresses, key=lambda text: (not text.startswith("192."), text.startswith("172."), text))


def format_instructions(urls: list[str]) -> str:
    """Return the text that tells the user to open `urls`, with a QR code of the first if it is on the LAN."""
    text = f"Open {' or '.join(urls)}"
    if not urls[0].startswith("https"):
        return text
    import segno

    # ANSI background colors need no Unicode, and are right on both light and dark terminals.
    segno.make(urls[0], error="l").terminal(code := io.StringIO(), border=2)
    return f"{code.getvalue()}{text}\nThe certificate is self-signed, so accept the browser's warning."


def _listen(address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((address, port))
    except OSError as error:
        raise TumambaError(
            f"Cannot listen on {address}:{port}: {error.strerror}. Pass another {format_parameter('port')}."
        ) from error


def _create_ssl_context(addresses: list[str]) -> ssl.SSLContext:
    import trustme

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    now = datetime.now(timezone.utc)
    certificate = trustme.CA().issue_cert(
        *addresses, not_before=now - timedelta(days=1), not_after=now + CERTIFICATE_LIFETIME
    )
    certificate.configure_cert(context)
    return context


@contextmanager
def _run_event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
