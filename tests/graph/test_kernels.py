import asyncio
import threading

import numpy as np
import pytest

from dbgstream import InvalidArgument, NotFound
from dbgstream.graph import Executor, Graph, KernelDefBuilder, Registry, ops


@pytest.fixture
def registry():
    registry = Registry()
    registry.register_op(
        "Which",
        inputs=["x: T"],
        outputs=["kernel: string"],
        attrs=["T: type", "suffix: string = ''"],
    )
    registry.register_op("Wait", inputs=["x: int32"], outputs=["y: int32"], attrs=["on: string"])
    return registry


def which(device="CPU"):
    return KernelDefBuilder("Which").device(device)


def offer(registry, **kernels):
    for name, definition in kernels.items():
        registry.register_kernel(definition)(lambda x, *, suffix, name=name: name + suffix)


async def chosen(registry, value, soft_placement=False, **options):
    graph = Graph(registry)
    node = graph.add("Which", [value], name="node", **options)
    return (await Executor(graph, soft_placement=soft_placement).run(node)).item().decode()


def test_a_kernel_def_keeps_what_it_is_given_in_order():
    builder = which("GPU").type_constraint("T", "int32").type_constraint("U", [bool, np.float32])
    built = builder.host_memory("b").host_memory("a").label("fast").priority(3).build()
    assert (built.op, built.device_type, built.label, built.priority) == ("Which", "GPU", "fast", 3)
    constraints = [(x.name, x.allowed_values.list.type) for x in built.constraint]
    assert constraints == [("T", [3]), ("U", [10, 1])]
    builder.host_memory("later")
    assert built.host_memory_arg == ["b", "a"]
    with pytest.raises(InvalidArgument, match="already 'fast'"):
        builder.label("faster")


async def test_kernels_are_selected_by_device_dtype_label_and_priority(registry):
    offer(
        registry,
        general=which(),
        floats=which().type_constraint("T", ["float32", "float64"]).priority(1).build(),
        doubles=which().type_constraint("T", "float64").priority(2),
        gpu=which("GPU").host_memory("x"),
        labelled=which().label("exact").priority(9),
    )
    assert await chosen(registry, 1, suffix="!") == "general!"
    assert await chosen(registry, 1.0) == "floats"
    assert await chosen(registry, np.float64(1)) == "doubles"
    assert await chosen(registry, 1.0, label="exact") == "labelled"
    for device in ("GPU", "/gpu:0", "/job:worker/task:1/device:GPU:3"):
        assert await chosen(registry, 1.0, device=device) == "gpu"


async def test_when_no_kernel_fits_the_error_lists_those_that_exist(registry):
    offer(registry, a=which().type_constraint("T", ["float32", "bool"]), b=which("TPU").label("x"))
    with pytest.raises(NotFound) as error:
        await chosen(registry, 1)
    assert str(error.value).splitlines() == [
        "node 'node': no Which kernel for device='CPU'; T=int32. Registered kernels:",
        "  device='CPU'; T in [float32, bool]",
        "  device='TPU'; label='x'",
    ]
    with pytest.raises(NotFound, match="device='GPU'"):
        await chosen(registry, 1.0, device="GPU")
    assert await chosen(registry, 1.0, device="GPU", soft_placement=True) == "a"


async def test_a_tie_is_an_error_but_a_users_kernel_replaces_a_built_in(registry):
    offer(registry, a=which(), b=which())
    with pytest.raises(InvalidArgument, match="several Which kernels fit"):
        await chosen(registry, 1)
    registry.register_kernel("Neg")(lambda x: x + 100)
    for graph, expected in ((Graph(registry), 101), (Graph(), -1)):
        assert await Executor(graph).run(-graph.constant(1)) == expected


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (KernelDefBuilder("Which"), "no device type"),
        (which().type_constraint("suffix", "int32"), "no type attribute 'suffix'"),
        (which().host_memory("y"), "no argument 'y'"),
        (which(), "no attribute 'missing'"),
    ],
)
def test_a_kernel_that_does_not_suit_its_op_is_refused(registry, definition, message):
    with pytest.raises(InvalidArgument, match=message):
        registry.register_kernel(definition)(lambda x, *, missing: x)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda: 1.0, r"must return 2 output\(s\)"),
        (lambda: (1.0, None), "returned None, not float32"),
        (lambda: (1.0, np.int32(1)), "returned int32, not float32"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
async def test_a_faulty_kernel_is_named(registry, kernel, message):
    registry.register_op("Two", outputs=["a: float", "b: float"])
    registry.register_kernel("Two")(kernel)
    graph = Graph(registry)
    with pytest.raises(InvalidArgument, match=rf"node 'two' \(Two\) failed: .*{message}"):
        await Executor(graph).run(graph.add("Two", name="two"))


async def test_independent_async_kernels_overlap_even_behind_other_work_and_in_loops(registry):
    meetings = {"a": asyncio.Barrier(2), "b": asyncio.Barrier(3)}

    @registry.register_kernel("Wait")
    async def wait(x, *, on):
        await meetings[on].wait()
        return x + 1

    graph = Graph(registry)
    zero = graph.constant(0)

    def meet(x, on):
        return graph.add("Wait", [x], on=on).output()

    def twice():
        loop = ops.while_loop(
            lambda i, _: i < 2, lambda i, j: [meet(i, "a"), meet(j, "a")], [zero, 5]
        )
        return meet(loop[1] * 2, "b")

    fetches = [
        meet(zero, "b"),
        twice(),
        meet(ops.cond(zero > 0, lambda: meet(zero, "a"), lambda: 7), "b"),
    ]
    assert await asyncio.wait_for(Executor(graph).run(fetches), 20) == [1, 15, 8]


@pytest.mark.parametrize("cause", ["failure", "cancel"])
async def test_a_run_that_ends_early_leaves_no_async_kernel_running(registry, cause):
    started, ended = asyncio.Event(), []

    @registry.register_kernel("Wait")
    async def wait(x, *, on):
        if on == "failure":
            await started.wait()
            raise RuntimeError("broken")
        try:
            started.set()
            await asyncio.Future()
        finally:
            ended.append(on)

    graph = Graph(registry)
    fetches = [graph.add("Wait", [0], on=on) for on in ("ever", cause)]
    run = asyncio.create_task(Executor(graph).run(fetches))
    await started.wait()
    if cause == "cancel":
        run.cancel()
    with pytest.raises(InvalidArgument if cause == "failure" else asyncio.CancelledError):
        await run
    assert "ever" in ended
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_blocking_kernel_leaves_the_loop_free_and_cancelling_stops_what_follows(registry):
    loop, entered, release, calls = (
        asyncio.get_running_loop(),
        asyncio.Event(),
        threading.Event(),
        [],
    )

    @registry.register_kernel("Wait")
    def wait(x, *, on):
        calls.append(on)
        loop.call_soon_threadsafe(entered.set)
        assert release.wait(20)
        return x

    graph = Graph(registry)
    last = graph.add("Wait", [graph.add("Wait", [0], on="first")], on="second")
    run = asyncio.create_task(Executor(graph).run(last))
    await entered.wait()
    run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run
    release.set()
    await loop.shutdown_default_executor()
    assert calls == ["first"]


@pytest.mark.parametrize(("size", "on_loop"), [(10, True), (100_000, False)])
async def test_an_inline_kernel_leaves_the_loop_only_for_large_inputs(registry, size, on_loop):
    registry.register_kernel(which(), inline=True)(lambda x: threading.current_thread().name)
    assert (await chosen(registry, np.zeros(size)) == threading.current_thread().name) == on_loop


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: x // 0, "integer division by zero"),
        (lambda x: ops.gather(x, -1), "index -1 is negative"),
        (lambda x: ops.gather(x, 3), "out of bounds"),
        (lambda x: ops.slice(x, [2], [2]), "outside shape"),
        (lambda x: ops.reshape(x, [2, -1]), "cannot reshape"),
        (lambda x: ops.reduce_sum(x, 1), "do not fit a tensor of rank 1"),
        (lambda x: ops.matmul(x, x), "multiplies matrices"),
        (
            lambda x: ops.identity(x, control_inputs=[x.node.graph.add("Assert", [False, x])]),
            "1, 2",
        ),
    ],
)
async def test_what_tensorflow_refuses_is_not_computed_in_numpys_way(build, message):
    graph = Graph()
    output = build(graph.placeholder("x", "int32"))
    with pytest.raises(InvalidArgument, match=f"failed: .*{message}"):
        await Executor(graph).run(output, {"x": [1, 2, 3]})


def test_a_kernel_that_would_ignore_its_attribute_is_refused(registry):
    with pytest.raises(InvalidArgument, match="'suffix': make it keyword-only"):
        registry.register_kernel(which())(lambda x, suffix="": suffix)
