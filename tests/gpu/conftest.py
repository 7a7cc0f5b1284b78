"""These need a CUDA device, and are skipped without one, in CI too."""

import pytest

from tests.torch.conftest import rig  # noqa: F401


@pytest.fixture(autouse=True)
def cuda():
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("there is no CUDA device")
