import pytest

from tests.conftest import has_gpu


@pytest.fixture(autouse=True)
def _needs_gpu():
    if not has_gpu():
        pytest.skip("the cuda backend needs CuPy and an NVIDIA GPU")
