"""The hand-tuned onnxruntime recipe that `benchmarks.batch` runs beside the batch command.

All texts are sorted by token count, a batch has at most 512 padded tokens, and each core has a
single-threaded lane. It holds everything in memory, and can neither resume nor survive a bad row.
"""

import csv
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

BATCH_TOKENS = 512


def main(model: str, tokenizer_file: str, source: str, out: str, max_length: str) -> None:
    with open(source, newline="", encoding="utf-8") as file:
        names, texts = zip(*list(csv.reader(file))[1:], strict=True)
    tokenizer = Tokenizer.from_file(tokenizer_file)
    tokenizer.no_padding()
    tokenizer.enable_truncation(int(max_length))
    tokens = [encoding.ids for encoding in tokenizer.encode_batch_fast(list(texts))]
    order = sorted(range(len(tokens)), key=lambda row: -len(tokens[row]))
    batches, start = [], 0
    while start < len(order):
        batches.append(order[start : start + max(1, BATCH_TOKENS // len(tokens[order[start]]))])
        start += len(batches[-1])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    embeddings = np.empty((len(tokens), session.get_outputs()[0].shape[-1]), np.float32)

    def embed(rows: list[int]) -> None:
        ids, mask, types = np.zeros((3, len(rows), len(tokens[rows[0]])), np.int64)
        for index, row in enumerate(rows):
            ids[index, : len(tokens[row])], mask[index, : len(tokens[row])] = tokens[row], 1
        (hidden,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": types})
        summed = (hidden * mask[:, :, None].astype(np.float32)).sum(axis=1)
        embeddings[rows] = summed / np.linalg.norm(summed, axis=1, keepdims=True)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(embed, batches))
    column = pa.FixedSizeListArray.from_arrays(embeddings.ravel(), embeddings.shape[1])
    pq.write_table(pa.table({"name": names, "embedding": column}), out, use_dictionary=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
