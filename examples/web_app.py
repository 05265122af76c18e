"""A FastAPI app that holds a pool of workers for its whole life.

python examples/web_app.py                        # a worker, on port 7471
uvicorn examples.web_app:app                      # WORKERS=host:port,... names others
curl 'localhost:8000/shout?text=hello'
"""

import asyncio
import os
import sys
from contextlib import asynccontextmanager, suppress

from fastapi import FastAPI, HTTPException, Request

import aiordma
from aiordma import rpc

SHOUT = rpc.Method("shout", str, str, idempotent=True)


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with rpc.Pool(os.environ.get("WORKERS", "127.0.0.1").split(",")) as pool:
        yield {"pool": pool}


app = FastAPI(lifespan=lifespan)


@app.get("/shout")
async def shout(text: str, request: Request) -> dict[str, str]:
    try:
        return {"text": await request.state.pool.call(SHOUT, text, timeout=5)}
    except (rpc.Unavailable, aiordma.BrokenError, TimeoutError) as error:
        raise HTTPException(503, str(error)) from None


async def work(address: str = "127.0.0.1") -> None:
    service = rpc.Service()

    @service.handle(SHOUT)
    async def upper(text: str) -> str:
        return text.upper()

    async with aiordma.serve(service, address) as server:
        print(f"Working on port {server.port}", flush=True)
        await server.serve_forever()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(work(*sys.argv[1:]))
