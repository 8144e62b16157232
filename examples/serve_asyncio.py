"""Serve a model's embeddings from asyncio, and ask for those of a file's lines from 64 callers at once.

python examples/serve_asyncio.py hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx Xenova/all-MiniLM-L6-v2 LINES

The second argument is a tokenizer.json, or the repository that has one. Requests and replies are lines of
JSON on a loopback socket. In a web framework, a route would await `embed` in the same way.
"""

import asyncio
import json
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import dataflow_rt as dfrt

CALLERS, MOST_TOKENS = 64, 256


async def embed(model: dfrt.CompiledModel, tokenizer: Tokenizer, text: str) -> list[float]:
    tokens = tokenizer.encode(text)
    known = {
        "input_ids": tokens.ids,
        "attention_mask": tokens.attention_mask,
        "token_type_ids": tokens.type_ids,
    }
    # The event loop stays free while the call runs on the model's own threads.
    hidden, *_ = (await model.run_async({x.name: [known[x.name]] for x in model.inputs})).values()
    mean = hidden[0].mean(axis=0)
    return (mean / np.linalg.norm(mean)).tolist()


async def start_server(model: dfrt.CompiledModel, tokenizer: Tokenizer) -> asyncio.Server:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async for line in reader:
            text = json.loads(line)
            try:
                reply = {"text": text, "embedding": await embed(model, tokenizer, text)}
            except dfrt.Error as error:  # Only this request fails.
                reply = {"text": text, "error": str(error)}
            writer.write(f"{json.dumps(reply)}\n".encode())
            await writer.drain()
        writer.close()

    return await asyncio.start_server(answer, "127.0.0.1")


async def caller(address: tuple[str, int], texts: list[str]) -> None:
    reader, writer = await asyncio.open_connection(*address)
    for text in texts:
        writer.write(f"{json.dumps(text)}\n".encode())
        print((await reader.readline()).decode(), end="")
    writer.close()
    await writer.wait_closed()


async def main(source: str, vocabulary: str, lines: str) -> None:
    tokenizer = (Tokenizer.from_file if Path(vocabulary).is_file() else Tokenizer.from_pretrained)(vocabulary)
    tokenizer.no_padding()
    tokenizer.enable_truncation(MOST_TOKENS)
    texts = Path(lines).read_text("utf-8").splitlines()
    with dfrt.compile(source) as model:
        await embed(model, tokenizer, "A first call prepares the kernels, so that no caller waits for that.")
        async with await start_server(model, tokenizer) as server:
            address = server.sockets[0].getsockname()
            await asyncio.gather(*(caller(address, texts[index::CALLERS]) for index in range(CALLERS)))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
