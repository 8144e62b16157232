"""Batch inference: `run_batch` from files to files, and `predict` on Dask collections.

The client reads a source in order and cuts it into chunks of a few seconds' work (`sources`, `chunks`).
A lane, which is a thread here or on a worker, takes a chunk through the `pipeline`: `encoders` make model
inputs, `batching` groups them, `forward` runs the model, and `results` makes columns. The `driver` keeps
the lanes busy and commits what they return to the `output` folder.
"""
