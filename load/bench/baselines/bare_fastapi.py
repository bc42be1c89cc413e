"""The floor: FastAPI on uvicorn in one process, with no Ray, tokenizer, queue or checks."""

from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse

from load.bench.baselines.fake_engine import FakeEngine, frames

app = FastAPI()
engine = FakeEngine()


@app.get("/v1/models")
async def models() -> dict[str, object]:
    return {"object": "list", "data": [{"id": "sim", "object": "model"}]}


@app.post("/v1/completions")
async def complete(request: Request) -> StreamingResponse:
    body = await request.json()
    words = engine.generate(body["max_tokens"])
    return StreamingResponse(frames(body, words), media_type="text/event-stream")
