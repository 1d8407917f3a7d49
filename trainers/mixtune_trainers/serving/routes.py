"""A replica's routes. Only the service calls them: it alone reads the token, which lies in its storage."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import StreamingResponse

from mixtune.runs.chat import ADDRESS_FILE, Address, ChatTask
from mixtune.runs.storage import Location
from mixtune_trainers.serving.replica import Replica


async def serve(replica: Replica, host: str, folder: Location) -> None:
    """Returns when the replica has left."""
    family, named = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    # asyncio turns Nagle's algorithm off only on sockets that name their protocol.
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.bind((host, 0))
        listener.listen()
        address = Address(url=f"http://{named}:{listener.getsockname()[1]}", token=secrets.token_urlsafe(32))
        options = {"log_level": "warning", "lifespan": "off", "timeout_graceful_shutdown": 2}
        server = uvicorn.Server(uvicorn.Config(_app(replica, address.token), **options))  # type: ignore[arg-type]
        serving = asyncio.create_task(server.serve([listener]))
        (folder / ADDRESS_FILE).write_bytes(address.model_dump_json().encode())
        if file := (folder / ADDRESS_FILE).local:
            file.chmod(0o640)
        try:
            await replica.run()
        finally:
            server.should_exit = True
            await serving


def _app(replica: Replica, token: str) -> FastAPI:
    async def require_token(authorization: Annotated[str, Header()] = "") -> None:
        if not secrets.compare_digest(authorization.encode(), f"Bearer {token}".encode()):
            raise HTTPException(401)

    app = FastAPI(dependencies=[Depends(require_token)], openapi_url=None)

    @app.post("/answers")
    async def answer(request: Request) -> StreamingResponse:
        async def lines(task: ChatTask) -> AsyncIterator[str]:
            async with aclosing(replica.answer(task)) as replies:
                async for reply in replies:
                    yield reply.model_dump_json(ensure_ascii=True) + "\n"  # Its reader ends a line at U+2028 too.

        return StreamingResponse(lines(ChatTask.model_validate_json(await request.body())))

    @app.post("/leave")
    async def leave() -> bool:
        return replica.leave_if_idle()

    return app
