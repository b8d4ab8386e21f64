"""The messages that `tumamba bench` accepts from its page, and the connection that carries them.

Jobs go out as server-sent events and results come back as POST requests. A WebSocket would fail on an iPhone,
where accepting a self-signed certificate covers HTTPS only.
"""

import asyncio
import queue
import threading
import time
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from ..bundle.manifest import to_json

MAX_SAMPLE_COUNT = 100_000
POLL_INTERVAL_S = 0.1
CLOSE_TIMEOUT_S = 2.0
# Without control characters, since this text reaches the terminal.
Text = Annotated[str, Meta(max_length=500, pattern=r"\A[^\x00-\x1f\x7f-\x9f]*\Z")]
Milliseconds = Annotated[float, Meta(gt=0, le=1e9)]


class Message(Struct, forbid_unknown_fields=True, kw_only=True):
    """A message from the page."""


class Hello(Message, tag="hello"):
    browser: Text
    platform: Text
    model: Text
    cores: Annotated[int, Meta(ge=1, le=4096)]
    gpu: Text | None
    """The WebGPU adapter's description; None without WebGPU."""


class Failure(Message, tag="failure"):
    message: Text


class Measurement(Message, tag="measurement"):
    backend_used: Literal["wasm", "webgpu", "webgpu + wasm"]
    threads: Annotated[int, Meta(ge=1, le=4096)] | None
    load_ms: Milliseconds
    first_ms: Milliseconds
    latencies_ms: Annotated[list[Milliseconds], Meta(min_length=1, max_length=MAX_SAMPLE_COUNT)]
    outputs: tuple[bytes, bytes]
    """The concatenated outputs before and after the timing, as base64."""


class JobResult(Message, tag="result"):
    job_id: int
    model: Measurement | Failure
    baseline: Measurement | Failure | None = None
    sustained: Annotated[list[tuple[Annotated[float, Meta(ge=0)], Milliseconds]], Meta(max_length=100)] = []
    """The start in seconds and the p50 of each window."""
    was_hidden: bool = False


class PageClosedError(Exception):
    """The page disconnected, or sent an invalid message."""


class PageConnection:
    """The connection to the first page that opens the event stream. Its methods are thread-safe."""

    def __init__(self, max_message_bytes: int) -> None:
        self._max_message_bytes = max_message_bytes
        self._incoming: queue.SimpleQueue[Hello | JobResult | PageClosedError] = queue.SimpleQueue()
        self._outgoing: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._is_claimed, self._stream_ended = False, threading.Event()
        self.send_message({"type": "start"})

    async def handle_request(self, request: web.Request) -> web.StreamResponse:
        """Serve the event stream for a GET, and accept one message for a POST."""
        if self._is_claimed != (request.method == "POST"):
            raise web.HTTPConflict(text="One page runs the benchmark, and it opens the event stream first.")
        return await (self._accept_message(request) if self._is_claimed else self._stream_events(request))

    async def _stream_events(self, request: web.Request) -> web.StreamResponse:
        self._is_claimed = True
        response = web.StreamResponse(
            headers={"Content-Type": "text/event-stream", "Cache-Control": "no-store"}
        )
        try:
            with suppress(ConnectionError):
                await response.prepare(request)
                while request.transport is not None:
                    if self._outgoing.empty():
                        await asyncio.sleep(POLL_INTERVAL_S)
                        continue
                    message = self._outgoing.get()
                    await response.write(b"data: " + to_json(message) + b"\n\n")
                    if message["type"] == "end":
                        break
        finally:
            self._incoming.put(PageClosedError("The browser tab was closed, or lost its connection."))
            self._stream_ended.set()
        return response

    async def _accept_message(self, request: web.Request) -> web.Response:
        try:
            body = await request.clone(client_max_size=self._max_message_bytes).read()
            self._incoming.put(msgspec.json.decode(body, type=Hello | JobResult))
        except ConnectionError:
            raise web.HTTPBadRequest() from None
        except web.HTTPRequestEntityTooLarge:
            self._incoming.put(
                PageClosedError(f"The page's message exceeds {self._max_message_bytes} bytes.")
            )
            raise
        except (msgspec.DecodeError, ValueError) as error:
            self._incoming.put(PageClosedError(f"The page sent an invalid message ({str(error)[:200]!a})."))
            raise web.HTTPBadRequest() from None
        return web.Response(status=204)

    def send_message(self, message: dict[str, Any]) -> None:
        """Queue a message for the page. A disconnect is reported by `receive_message`."""
        self._outgoing.put(message)

    def close(self, is_complete: bool) -> None:
        """Tell the page whether the benchmark completed, and end its stream."""
        self.send_message({"type": "end", "isComplete": is_complete})
        if self._is_claimed:
            self._stream_ended.wait(CLOSE_TIMEOUT_S)

    def receive_message(self, deadline: float) -> Hello | JobResult | None:
        """Return the next message, or None at `deadline` on the monotonic clock. Raises PageClosedError."""
        while (remaining_s := deadline - time.monotonic()) > 0:
            with suppress(queue.Empty):
                # In short waits, since Ctrl-C does not interrupt one on Windows.
                message = self._incoming.get(timeout=min(remaining_s, 0.5))
                if isinstance(message, PageClosedError):
                    raise message
                return message
        return None
