"""Find the rows of a job's output that are nearest in meaning to some questions.

python examples/search_embeddings.py hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx embeddings "a question"
"""

import sys

import dask.dataframe as dd
import numpy as np
import pandas as pd

import dataflow_rt as dfrt

if __name__ == "__main__":
    model, out, *questions = sys.argv[1:]
    rows = pd.read_parquet(out).dropna(subset="embedding")
    asked = dd.from_pandas(pd.DataFrame({"text": questions}), npartitions=1)
    embedded = dfrt.predict(model, asked, text="text", pool="mean", normalize=True).compute()
    similarities = np.stack(embedded["embedding"]) @ np.stack(rows["embedding"]).T
    for question, similarity in zip(questions, similarities, strict=True):
        print(f"\n{question}")
        for row in rows.assign(similarity=similarity).nlargest(3, "similarity").itertuples():
            print(f"  {row.similarity:.2f}  {row.name}: {row.text.splitlines()[0]}")
