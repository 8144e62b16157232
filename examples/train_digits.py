"""Train a small convolutional network on scikit-learn's digits, and export it.

pip install scikit-learn
python examples/train_digits.py digits.onnx
"""

import sys

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import dataflow_rt as dfrt

EPOCHS, BATCH = 15, 32


def network(rng: np.random.Generator) -> dfrt.Graph:
    """Any ONNX, TFLite or circle file would do in its place."""
    b = dfrt.GraphBuilder("digits")

    def parameters(name: str, *shape: int) -> list:
        weights = rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        bias = np.zeros(shape[0])
        return [
            b.constant(weights, "float32", name=f"{name}.weight"),
            b.constant(bias, "float32", name=f"{name}.bias"),
        ]

    x = b.input("image", "float32", ("batch", 1, 8, 8))
    x = b.op("Relu", b.op("Conv", x, *parameters("conv1", 32, 1, 3, 3), pads=(1, 1, 1, 1)))
    x = b.op("Relu", b.op("Conv", x, *parameters("conv2", 64, 32, 3, 3), pads=(1, 1, 1, 1)))
    x = b.op("Flatten", b.op("MaxPool", x, kernel_shape=(2, 2), strides=(2, 2)))
    b.output("logits", b.op("Gemm", x, *parameters("classifier", 10, 1024), transB=1))
    return b.build()


def digits() -> list[np.ndarray]:
    """Images to train on, images held out, and the labels of each."""
    data = load_digits()
    images = (data.images[:, None] / 16).astype(np.float32)
    return train_test_split(images, data.target, test_size=0.25, stratify=data.target, random_state=0)


def main(path: str, backend: str = "cpu") -> None:
    rng = np.random.default_rng(0)
    images, held_out, labels, answers = digits()
    with dfrt.Trainer(network(rng), optimizer="adam", learning_rate=0.002, backend=backend) as trainer:
        for epoch in range(EPOCHS):
            batches = np.array_split(rng.permutation(len(images)), len(images) // BATCH)
            losses = [trainer.step({"image": images[rows]}, labels[rows]) for rows in batches]
            print(f"epoch {epoch + 1}: loss {np.mean(losses):.4f}")
        trainer.export(path)
    with dfrt.compile(path, backend) as model:
        predictions = model.run({"image": held_out})["logits"].argmax(axis=1)
    print(f"{np.mean(predictions == answers):.1%} of {len(answers)} held-out digits are right; wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:] or ["digits.onnx"])
