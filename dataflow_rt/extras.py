"""The packages that are not in the base install, and what to say when one is missing."""

from importlib.util import find_spec

from dataflow_rt.errors import Error

MODULES_OF_EXTRA = {
    "batch": ("duckdb", "fsspec", "pandas", "PIL", "pyarrow", "tokenizers", "tqdm"),
    "cluster": ("distributed",),
    "cuda": ("cudnn", "cupy", "nvmath"),
    "hub": ("huggingface_hub",),
    "regex": ("re2",),
}


def require(purpose: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            (extra,) = (extra for extra, its_own in MODULES_OF_EXTRA.items() if module in its_own)
            # By path, since the project is not on PyPI, where its name could be anyone's.
            raise Error(
                f"{purpose} needs the module {module}, which comes with the {extra} extra: "
                f'run pip install ".[{extra}]" in a clone of dataflow-rt'
            )
