"""A server of sentence embeddings that can be debugged one request at a time.

    python examples/embedding_server.py
    curl localhost:8000/embed -H 'X-Request-ID: mine' -d '{"input_ids": [101, 7592, 102]}'

It needs `dbgstream[onnx]` and `huggingface_hub`, and downloads MiniLM. In other terminals:

    dbgstream serve
    dbgstream tail '*Softmax*' --request mine
    dbgstream break embedding --request mine

The model trusts its mask. Add `"attention_mask": [1, 3, 1]`, and ask `dbgstream why`.
"""

import argparse
from contextlib import asynccontextmanager

import numpy as np
import uvicorn
from huggingface_hub import hf_hub_download
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import dbgstream
from dbgstream.graph import Executor, Graph


def model_path():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def feeds_of(body):
    ids = np.array([body["input_ids"]], "int64")
    mask = np.array([body.get("attention_mask", [1] * ids.size)], "int64")
    if ids.ndim != 2 or mask.shape != ids.shape or not 0 < ids.size <= 512:
        raise ValueError("give 1 to 512 input_ids, and a mask of that length")
    if ids.min() < 0 or ids.max() >= 30522:
        raise ValueError("a token is not in the vocabulary")
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def pooled(hidden, feeds):
    mask = feeds["attention_mask"][0].astype("float32")
    return mask @ hidden[0] / max(mask.sum(), 1)


def answer_of(embedding):
    if not np.isfinite(embedding).all():
        return JSONResponse({"error": "the embedding is not finite"}, 500)
    return JSONResponse({"embedding": embedding.tolist()})


def make_app(pub):
    executor = Executor(Graph.load(model_path()), pub, fused=True, trap=True)

    async def embed(request):
        try:
            feeds = feeds_of(await request.json())
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            return JSONResponse({"error": repr(error)}, 400)
        hidden = await executor.run("last_hidden_state", feeds)
        return answer_of(await pub.tap("embedding", pooled(hidden, feeds)))

    @asynccontextmanager
    async def lifespan(app):
        async with pub:
            # The first run loads the model, and offers its names.
            feeds = feeds_of({"input_ids": [101, 102]})
            await executor.run("last_hidden_state", feeds)
            yield

    app = Starlette(routes=[Route("/embed", embed, methods=["POST"])], lifespan=lifespan)
    return dbgstream.asgi.Middleware(app, pub)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=8000)
    port = parser.parse_args().port
    app = make_app(dbgstream.Publisher(run="embeddings"))
    uvicorn.run(app, host="127.0.0.1", port=port, access_log=False)
