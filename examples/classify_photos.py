"""Classify a folder of photos on two workers, and count what they show.

python examples/classify_photos.py resnet50.onnx config.json photos classes
"""

import sys

import pandas as pd

import dataflow_rt as dfrt

# Workers import this file, so the job must not start when they do.
if __name__ == "__main__":
    model, labels, photos, out = sys.argv[1:]
    print(dfrt.run_batch(model, photos, out, workers=2, labels=labels, top_k=3))
    best = pd.read_parquet(out)["labels"].dropna().str[0]
    for label, count in best.value_counts().head(10).items():
        print(f"{count:6,}  {label}")
