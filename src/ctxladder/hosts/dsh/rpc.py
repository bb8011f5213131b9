"""Bidirectional RPC between the bundle and the child, with one JSON frame per line."""

import asyncio
import json
import traceback
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any, BinaryIO

from anyio.to_thread import run_sync

from ctxladder.core.errors import LadderError
from ctxladder.formats.json_values import Json

RpcFunction = Callable[[str, Json], Awaitable[Any]]  # takes a method name and its parameters


class RpcChannel:
    """Use it from one event loop. Each request is a task, so one that waits holds no thread."""

    def __init__(self, input_stream: BinaryIO, output_stream: BinaryIO) -> None:
        self._input_stream, self._output_stream = input_stream, output_stream
        self._call_ids = count(1)
        self._pending_calls: dict[int, asyncio.Future[Json]] = {}
        self._request_tasks: set[asyncio.Task[None]] = set()  # the loop's references are weak

    def send_frame(self, **frame: Any) -> None:
        self._output_stream.write(json.dumps(frame).encode() + b"\n")
        self._output_stream.flush()

    async def call_host(self, method: str, params: Json) -> Json:
        """Call `method` in the bundle and return its result."""
        call_id = next(self._call_ids)
        response = self._pending_calls[call_id] = asyncio.Future()
        self.send_frame(id=call_id, method=method, params=params)
        return await response

    async def serve_requests(self, handler: RpcFunction) -> None:
        """Start `handler` for each request, in order, until the host closes the input."""
        loop = asyncio.get_running_loop()

        def read_frames() -> None:
            """It blocks, since not every platform can poll a pipe."""
            while (line := self._input_stream.readline()).endswith(b"\n"):
                loop.call_soon_threadsafe(self._handle_frame, json.loads(line), handler)

        await run_sync(read_frames)

    def _handle_frame(self, frame: Json, handler: RpcFunction) -> None:
        if "method" in frame:
            task = asyncio.create_task(self._send_response(frame, handler))
            self._request_tasks.add(task)
            task.add_done_callback(self._request_tasks.discard)
        elif not (response := self._pending_calls.pop(frame["id"])).cancelled():
            response.set_result(frame["result"])

    async def _send_response(self, frame: Json, handler: RpcFunction) -> None:
        try:
            self.send_frame(id=frame["id"], result=await handler(frame["method"], frame["params"]))
        except LadderError as error:
            self.send_frame(id=frame["id"], error=str(error))
        except Exception as error:
            # The exception's message is omitted, because it may quote the conversation.
            traceback.print_tb(error.__traceback__)
            self.send_frame(id=frame["id"], error=f"an internal error ({type(error).__name__})")
