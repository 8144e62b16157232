"""The post-processing of single-shot detectors."""

from __future__ import annotations

import numpy as np

from dataflow_rt.frontends.tflite.node import Node, Translated, translates
from dataflow_rt.frontends.tflite.schema import read_flexbuffer

# The outputs are padded to this many at most, whatever is found.
_MOST_DETECTIONS = 1 << 20


@translates("TFLite_Detection_PostProcess")
def detections(node: Node) -> Translated:
    options = read_flexbuffer(node.option("custom"))
    encodings, scores, anchors = node.inputs
    most, classes_per_box = int(options["max_detections"]), int(options["max_classes_per_detection"])
    if most * classes_per_box > _MOST_DETECTIONS:
        raise ValueError(f"it lists at most {_MOST_DETECTIONS} detections")

    # Boxes are a centre and a size, each as y and x, relative to their anchors'. Key points may follow.
    scales = np.array([options[f"{axis}_scale"] for axis in "yxhw"], np.float32)
    encodings = node.op("Div", node.op("Slice", encodings, [0], [4], [2]), scales)
    (shift, growth), (origin, size) = (node.ops("Split", 2, x, [2, 2], axis=-1) for x in (encodings, anchors))
    centre = node.op("Add", node.op("Mul", shift, size), origin)
    half = node.op("Mul", node.op("Exp", growth), node.op("Mul", size, 0.5))
    return node.ops(
        "SelectDetections",
        4,
        node.op("Concat", node.op("Sub", centre, half), node.op("Add", centre, half), axis=-1),
        scores,
        classes=int(options["num_classes"]),
        most=most,
        classes_per_box=classes_per_box,
        most_per_class=int(options.get("detections_per_class", 100))
        if options.get("use_regular_nms")
        else None,
        least_score=float(options["nms_score_threshold"]),
        most_overlap=float(options["nms_iou_threshold"]),
    )
