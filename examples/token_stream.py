"""distilgpt2's tokens, streamed from a pool of workers through FastAPI.

python examples/token_stream.py                   # a worker, on port 7471; or give it host:port
uvicorn examples.token_stream:app                 # WORKERS=host:port,... names others
curl -N 'localhost:8000/generate?prompt=Once+upon&tokens=500'     # Ctrl-C stops the worker too
"""

import os
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated

import msgspec
from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.responses import StreamingResponse

from aiordma import rpc, sync

MODEL = "distilbert/distilgpt2"


class Prompt(msgspec.Struct):
    text: str
    tokens: int


GENERATE = rpc.Stream("generate", Prompt, str)


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with rpc.Pool(os.environ.get("WORKERS", "127.0.0.1").split(",")) as pool:
        yield {"pool": pool}


app = FastAPI(lifespan=lifespan)


async def generation(request: Request, prompt: str, tokens: Annotated[int, Query(gt=0)] = 50):
    """FastAPI leaves the block when the response ends or its client goes. The worker then stops."""

    async def whole(first: str) -> AsyncIterator[str]:
        yield first
        async for piece in pieces:
            yield piece

    try:
        async with request.state.pool.stream(GENERATE, Prompt(prompt, tokens)) as pieces:
            yield whole(await anext(pieces, ""))  # an error before it can still set the status
    except rpc.Unavailable as error:
        raise HTTPException(503, str(error)) from None
    except rpc.RemoteError as error:
        raise HTTPException(422 if error.kind == "ValueError" else 502, str(error)) from None


@app.get("/generate")
async def generate(pieces: Annotated[AsyncIterator[str], Depends(generation)]):
    return StreamingResponse(pieces, media_type="text/plain")


def work(address: str = "127.0.0.1") -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    service = rpc.Service(max_calls=16)

    @service.handle(GENERATE, threads=2, initializer=lambda: torch.set_grad_enabled(False))
    def continuation(prompt: Prompt) -> Iterator[str]:
        new, made, shown, cache = tokenizer.encode(prompt.text), [], 0, None
        if not 0 < len(new) <= model.config.n_positions - prompt.tokens:
            raise ValueError(f"give a prompt, and at most {model.config.n_positions} tokens in all")
        try:
            while len(made) < prompt.tokens:
                output = model(torch.tensor([new]), past_key_values=cache)
                new, cache = [int(output.logits[0, -1].argmax())], output.past_key_values
                made += new
                text = tokenizer.decode(made, clean_up_tokenization_spaces=False)
                text = text.rstrip("\ufffd")  # a character can take several tokens
                yield text[shown:]
                shown = len(text)
        finally:
            print(f"Made {len(made)} of {prompt.tokens} tokens", flush=True)

    with sync.serve(service, address) as server:
        print(f"Working on port {server.port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        work(*sys.argv[1:])
