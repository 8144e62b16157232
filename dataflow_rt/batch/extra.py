"""The packages that batch inference needs beyond the base install."""

from importlib.util import find_spec

from dataflow_rt.errors import Error


def require(*modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise Error(f"this needs {module}, which the batch extra has: pip install 'dataflow-rt[batch]'")
