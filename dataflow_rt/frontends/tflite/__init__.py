"""TFLite and circle files, and nnpackages of them. Circle's schema is a superset of TFLite's."""


def is_flatbuffer_model(head: bytes) -> bool:
    return head[4:8] in (b"TFL3", b"CIR0")
