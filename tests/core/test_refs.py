import pytest

from dbgstream._core.events import EVIDENCE
from dbgstream._core.refs import PARAMETER_KIND, Role, TensorRef, readings


@pytest.mark.parametrize(
    ("tensor", "kind", "role"),
    [
        (TensorRef("fc"), "Linear", Role.OUTPUT),
        (TensorRef("gradual"), "", Role.OUTPUT),
        (TensorRef("fc/grad"), "Linear", Role.GRADIENT),
        (TensorRef("fc.weight"), PARAMETER_KIND, Role.PARAMETER),
        (TensorRef("fc.weight/grad"), PARAMETER_KIND, Role.GRADIENT),
        (TensorRef("fc/grad", op=EVIDENCE), "Linear", Role.EVIDENCE),
    ],
)
def test_a_tensor_has_one_role(tensor, kind, role):
    assert tensor.role(kind) is role


def test_a_name_with_colons_is_first_read_as_it_stands():
    assert readings("a:1:Op") == [TensorRef("a:1:Op"), TensorRef("a", 1, "Op")]
    assert readings("a:1") == [TensorRef("a:1"), TensorRef("a", 1)]
