"""Under torch.compile a watch gives values or a notice, and never a recompile."""

import pytest

from tests.torch.support import assert_same, blamed, models, nn, torch

pytestmark = pytest.mark.peer("torch")


@pytest.fixture
def backend():
    yield models.CountingBackend()
    torch.compiler.reset()


def compiled(form, model, backend):
    if form == "method":
        model.compile(backend=backend, fullgraph=True)
        return model
    target = model if form == "module" else models.forward_function(model)
    return torch.compile(target, backend=backend, fullgraph=True)


@pytest.mark.parametrize("attach_first", [True, False])
@pytest.mark.parametrize("form", ["module", "method", "function"])
def test_a_watch_inside_compiled_code_is_told_that_it_cannot_fire(rig, backend, form, attach_first):
    model, x = models.Net().eval(), models.batch()
    if attach_first:
        rig.attach(model)
    run = compiled(form, model, backend)
    first = run(x)
    if not attach_first:
        rig.attach(model)
    run(x)
    graphs = len(backend.graphs)
    for _ in range(3):
        rule = rig.watch("blocks.0.up")
        assert torch.equal(run(x), first)
        rig.unwatch(rule)
        run(x)
    assert (len(backend.graphs), rig.events()) == (graphs, [])
    assert "cannot fire" in rig.notices()[-1]
    assert "uncompile=True" in rig.notices()[-1]
    assert form == "function" or "blocks.0.up" in rig.notices()[-1]


@pytest.mark.parametrize("form", ["module", "method"])
def test_the_output_and_the_parameters_of_a_compiled_model_arrive(rig, backend, form):
    model, x = models.Net(), models.batch()
    run = compiled(form, model, backend)
    rig.attach(model)
    run(x)
    for pattern in ("output*", "head.weight*"):
        rig.watch(pattern)
    output = run(x)
    output.sum().backward()
    assert_same(rig.value("output"), output)
    assert_same(rig.value("output/grad"), torch.ones_like(output))
    assert_same(rig.value("head.weight"), model.head.weight)
    assert_same(rig.value("head.weight/grad"), model.head.weight.grad)
    assert len(backend.graphs) == 1


@pytest.mark.parametrize("form", ["module", "method", "function"])
def test_uncompile_gives_values_while_the_watch_is_open(rig, backend, form):
    model = models.Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rig.attach(model, optimizer=optimizer, uncompile=True)
    run = compiled(form, model, backend)
    for _ in range(2):
        models.train(run, optimizer, 2)
        rule = rig.watch("blocks.0.up")
        models.train(run, optimizer, 2)
        rig.unwatch(rule)
    models.train(run, optimizer, 2)
    steps = {event.step for event in rig.events()}
    assert {3, 7} <= steps <= {2, 3, 6, 7}
    assert (len(backend.graphs), rig.notices()) == (1, [])
    torch.compile(torch.sin, backend=backend)(torch.ones(1))
    assert len(backend.graphs) == 2


def test_uncompile_follows_the_callers_steps_without_an_optimizer(rig, backend):
    model = models.mlp()
    rig.attach(model, uncompile=True)
    run = compiled("function", model, backend)
    run(models.batch())
    rig.watch("act")
    rig.dbg.step()
    run(models.batch())
    assert [(event.step, event.name) for event in rig.events()] == [(1, "act")]


@pytest.mark.parametrize("build", ["Net", "Breaks"])
def test_the_graphs_are_those_of_the_plain_model(rig, backend, build):
    def operations():
        torch.compiler.reset()
        backend.graphs.clear()
        torch.compile(model, backend=backend)(models.batch()).sum().backward()
        return [code.count(" = torch.") + code.count("in()") for code in backend.graphs]

    model = getattr(models, build)()
    plain = operations()
    rig.attach(model, trap=True)
    rig.watch("*")
    assert operations() == plain


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")
def test_steps_are_counted_when_the_whole_step_is_compiled(rig, backend):
    model = models.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rig.attach(model, optimizer=optimizer, trap=True)
    step = torch.compile(models.step_function(model, optimizer), backend=backend)
    for _ in range(2):
        step(models.batch())
    graphs = len(backend.graphs)
    rig.watch("act")
    rig.watch("a.weight/grad")
    for _ in range(4):
        step(models.batch())
    assert (rig.dbg.current_step, len(backend.graphs)) == (6, graphs)
    assert [event.step for event in rig.events()] == [2, 3, 4, 5]
    assert "Nothing came from act in step 3" in rig.notices()[-1]


@pytest.mark.parametrize("form", ["module", "method"])
def test_a_model_compiled_after_its_first_call_is_compiled_once(rig, backend, form):
    torch.compile(torch.sin, backend=backend)  # as a library does at its import
    model, x = models.Net().eval(), models.batch()
    rig.attach(model)
    model(x)
    run = compiled(form, model, backend)
    for _ in range(5):
        run(x)
    assert len(backend.graphs) == 1


def test_the_trap_finds_the_line_inside_a_compiled_model(rig, backend):
    model = models.Net()
    model.blocks[1].spot.function = models.log_of_negative
    rig.attach(model, trap=True)
    torch.compile(model, backend="aot_eager")(models.batch())
    finding = rig.why()
    assert blamed(finding) == (0, "blocks.1.spot", "forward", "nan")
    assert finding.culprit.code == "return (x - 1000).log()"
    assert finding.inputs[0].saved


def test_a_model_that_only_compiled_code_calls_is_trapped_at_the_right_step(rig, backend):
    model = models.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rig.attach(model, optimizer=optimizer, trap=True)
    run = compiled("function", model, backend)
    models.train(run, optimizer, 4, lambda step, x: step == 2 and x.fill_(torch.nan))
    assert blamed(rig.why()) == (2, "input", "forward", "data")


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")
@pytest.mark.parametrize("form", ["method", "function", "step", "inductor"])
def test_a_backward_fault_in_compiled_code_is_found_and_skipped(rig, backend, form):
    model = models.Chain(nn.Linear(4, 4, bias=False), models.Apply(lambda x: x.square().sqrt()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rig.attach(model, optimizer=optimizer, on_fault="skip")
    if form == "step":
        step = torch.compile(models.step_function(model, optimizer), backend=backend)
    else:
        run = torch.compile(model) if form == "inductor" else compiled(form, model, backend)
        step = models.step_function(run, optimizer)
    for number in range(5):
        if number == 2:
            graphs = len(backend.graphs)
        step(models.batch() * torch.tensor([1, number != 3, 1])[:, None, None])
    finding = rig.why()
    assert (*blamed(finding), finding.culprit.op) == (3, "1", "backward", "nan", "sqrt")
    # A compiled optimizer is compiled once more for the update that has no gradients.
    assert (finding.samples, len(backend.graphs)) == ((1,), graphs + (form == "step"))
    assert model[0].weight.isfinite().all()


def test_a_fault_that_only_compiled_code_shows_is_reported_as_that(rig, backend):
    def broken(graph, inputs):
        return lambda *arguments: [result * torch.nan for result in graph(*arguments)]

    rig.attach(model := models.mlp(), trap=True)
    torch.compile(model, backend=broken)(models.batch()).sum().backward()
    assert (rig.why().reproduced, rig.why().culprit) == (False, None)
    assert "Only the compiled code shows this fault" in str(rig.why())
