from contextlib import ExitStack

import pytest

from tests.torch.support import Rig, no_swallowed_errors


@pytest.fixture
def rig(tmp_path):
    with no_swallowed_errors(), ExitStack() as stack:
        yield Rig(stack, tmp_path / "recording")
