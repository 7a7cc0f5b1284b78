"""Reading tensors: statistics on their device, with the CPU standing in, and subclasses."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest

from dbgstream._core import frameworks, stats
from dbgstream._core.errors import Unsupported
from tests.core.reference import AWKWARD, check_stats
from tests.support import NUMPY_DTYPES, random_bits
from tests.torch.support import DEADLINE, JOBS, Later, torch

pytestmark = pytest.mark.peer("torch")
values = Later("dbgstream.torch._values")
FLOAT8 = ["float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz"]


@pytest.fixture
def on_device(monkeypatch):
    monkeypatch.setattr("dbgstream.torch._values.is_on_device", lambda value: True)
    monkeypatch.setattr(stats, "DEVICE_BLOCK", 1000)


@pytest.fixture(params=["host", "device"])
def summarize(request):
    if request.param == "host":
        return frameworks.summarize
    request.getfixturevalue("on_device")
    return values.summarize


@pytest.fixture
def reads(monkeypatch):
    """The element count of each read that would make the host wait for a device."""
    counts = []
    for name in ("cpu", "tolist", "item", "numpy", "__bool__", "__float__", "__int__"):
        original = getattr(torch.Tensor, name)

        def counted(tensor, *arguments, read=original):
            counts.append(tensor.numel())
            return read(tensor, *arguments)

        monkeypatch.setattr(torch.Tensor, name, counted)
    return counts


@pytest.mark.parametrize("dtype", [*NUMPY_DTYPES, "bfloat16", *FLOAT8])
def test_any_bits_agree_with_numpy_in_float64(on_device, dtype):
    array = random_bits(dtype, (50, 70))
    check_stats(values.summarize(values.to_torch(array)), array, 1e-12)


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_values_agree_with_numpy_in_float64(summarize, name):
    check_stats(summarize(values.to_torch(AWKWARD[name])), AWKWARD[name])


def test_any_layout(summarize):
    grid = torch.randn(6, 50, 70, dtype=torch.complex64)
    grid[3, 4, 6] = torch.nan
    views = (
        grid.permute(2, 0, 1),
        grid[::2, 1:, ::3],
        grid[3, 4].expand(1, 40, 70),
        grid.conj().imag,
    )
    for view in views:
        check_stats(summarize(view), view.resolve_neg().numpy())


def test_no_op_allocates_more_than_a_block(on_device):
    gaps = torch.randn(4, 2, 3000)[:, :, ::2]
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        values.summarize(gaps)
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 8 * stats.DEVICE_BLOCK


def test_statistics_and_conditions_take_one_small_read(rig, on_device, reads):
    rig.watch("x", "stats")
    rig.watch("x", when="max > 5000")
    rig.watch("x", when="nan")
    tensor = torch.arange(4000.0, requires_grad=True)
    rig.dbg.tap("x", tensor)
    assert reads == [4 * 11]
    rig.dbg.tap("x", tensor * 2)
    assert reads == [4 * 11, 4 * 11, 4000]
    quiet, loud = rig.events()
    assert (quiet.dtype, quiet.shape, quiet.value) == ("float32", (4000,), None)
    check_stats(quiet.stats, np.arange(4000.0))
    assert np.array_equal(loud.value, 2 * np.arange(4000.0))


def test_a_full_device_leaves_the_statistics_to_the_host(on_device, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(stats, "reduce_on_device", fail)
    check_stats(frameworks.summarize(torch.arange(5.0)), np.arange(5.0))


def refusing(name, hook):
    def refuse(cls, *arguments, **options):
        pytest.fail("the subclass's own code ran")

    return type(name, (torch.Tensor,), {hook: classmethod(refuse)})


def fake():
    with Later("torch._subclasses").FakeTensorMode():
        return torch.ones(3)


def wrapper():
    return torch.Tensor._make_wrapper_subclass(refusing("Packed", "__torch_dispatch__"), (3,))


def awaited(inner):
    return Later("torch.distributed._functional_collectives").AsyncCollectiveTensor(inner)


@pytest.mark.parametrize(
    ("make", "shape", "reason"),
    [
        (fake, (3,), "FakeTensor"),
        (wrapper, (3,), "Packed"),
        (lambda: awaited(wrapper()), (3,), "Packed"),
        (lambda: awaited(fake()), (3,), "FakeTensor"),
        (lambda: torch.nn.UninitializedParameter(), None, "lazy"),
        (lambda: torch.ones(3, device="meta"), (3,), "meta"),
    ],
)
def test_a_tensor_without_data_says_why(summarize, make, shape, reason):
    tensor = make()
    assert frameworks.describe(tensor) == ("float32", shape)
    for read in (summarize, frameworks.to_array, lambda each: frameworks.to_array([each])):
        with pytest.raises(Unsupported, match=reason):
            read(tensor)


def test_a_subclass_with_data_is_read_without_its_own_code(summarize):
    tensor = torch.arange(3.0).as_subclass(refusing("Tagged", "__torch_function__"))
    assert frameworks.describe(tensor) == ("float32", (3,))
    assert frameworks.to_array(tensor)[1].tolist() == [0, 1, 2]
    assert summarize(tensor).mean == 1


def refusing_mode(base, hook):
    return type("Refusing", (base,), {hook: lambda *_, **__: pytest.fail("the mode saw a read")})()


@pytest.mark.parametrize(
    "mode",
    [
        lambda: Later("torch._subclasses").FakeTensorMode(),
        lambda: refusing_mode(torch.overrides.TorchFunctionMode, "__torch_function__"),
        lambda: refusing_mode(
            Later("torch.utils._python_dispatch").TorchDispatchMode, "__torch_dispatch__"
        ),
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
        lambda: torch.inference_mode(),
        contextlib.nullcontext,
    ],
)
def test_no_mode_sees_or_changes_a_read(summarize, mode):
    tensor = torch.nn.Parameter(torch.arange(3.0))
    with mode():
        array, found = frameworks.to_array(tensor)[1], summarize(tensor)
        assert frameworks.describe(tensor) == ("float32", (3,))
    assert (array.tolist(), found.mean) == ([0, 1, 2], 1)


def test_a_plain_tensor_is_read_inside_a_transform(summarize):
    constant, found = torch.arange(3.0), []
    torch.func.grad(lambda x: found.append(summarize(constant)) or x.sum())(torch.ones(2))
    assert found[0].mean == 1


def test_distributed_tensors_are_read_and_edited_with_no_collective(tmp_path):
    command = [sys.executable, JOBS / "wrapped_tensors.py", tmp_path / "store"]
    ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(DEADLINE) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
