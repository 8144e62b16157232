"""Embed the column `text` of a CSV, keeping `name`. Run it again to resume after an interruption.

python examples/embed_texts.py hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx docstrings.csv embeddings
"""

import sys

import dataflow_rt as dfrt

if __name__ == "__main__":
    model, source, out = sys.argv[1:]
    summary = dfrt.run_batch(
        model, source, out, text="text", pool="mean", normalize=True, keep=["name", "text"]
    )
    print(summary)
