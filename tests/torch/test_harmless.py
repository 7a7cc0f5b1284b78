"""Whatever ordinary code does to or with a model gives the same result once it is attached."""

import copy
import functools
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.torch.support import models, nn, torch

pytestmark = pytest.mark.peer("torch")
USES = {}


def use(function):
    USES[function.__name__] = function
    return function


def gradients(model, output):
    output.square().sum().backward()
    return [output, *(parameter.grad for parameter in model.parameters())]


def trained(model, optimizer):
    return [*models.train(model, optimizer, 3), *model.parameters()]


@use
def training(model, x):
    return trained(model, torch.optim.AdamW(model.parameters()))


@use
def optimizer_with_closure(model, x):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    optimizer.step(lambda: optimizer.zero_grad() or gradients(model, model(x))[0].square().sum())
    return list(model.parameters())


@use
def deepcopy_and_pickle(model, x):
    gradients(model, model(x))
    copies = [copy.deepcopy(model), copy.copy(model), pickle.loads(pickle.dumps(model))]
    return [twin(x) for twin in copies]


@use
def saving(model, x):
    optimizer, file = torch.optim.Adam(model.parameters()), io.BytesIO()
    trained(model, optimizer)
    torch.save([model, optimizer, model(x), model.state_dict(keep_vars=True)], file)
    assert b"dbgstream" not in file.getvalue()
    file.seek(0)
    return [torch.load(file, weights_only=False)[0](x)]


@use
def loading_a_state_dict(model, x):
    gradients(model, model(x))
    model.load_state_dict(models.Net().state_dict(), assign=True)
    return gradients(model, model(x))


@use
def converting(model, x):
    gradients(model, model(x))
    return gradients(model.double(), model(x.double()))


@use
def converting_by_swapping(model, x):
    from torch import __future__ as future

    gradients(model, model(x))
    future.set_swap_module_params_on_conversion(True)
    try:
        return gradients(model.double(), model(x.double()))
    finally:
        future.set_swap_module_params_on_conversion(False)


@use
def changing_the_output_in_place(model, x):
    return gradients(model, model(x).mul_(2).add_(1))


@use
def checkpointing(model, x):
    results = []
    for model.reentrant in (True, False):
        results += [tensor.clone() for tensor in gradients(model, model(x))]
    return results


@use
def selective_checkpointing(model, x):
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    for block in model.blocks:
        block.act.inplace = False
    saved = [torch.ops.aten.addmm.default, torch.ops.aten.linalg_vector_norm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    return gradients(model, checkpoint(model, x, use_reentrant=False, context_fn=contexts))


@use
def no_grad_and_inference_mode(model, x):
    with torch.no_grad():
        first = model(x)
    with torch.inference_mode():
        second = model(x.clone())
    return [first, second, *gradients(model, model(x))]


@use
def autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return gradients(model, model(x))


@use
def double_backward(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
    return gradients(model, slope)


@use
def backward_twice(model, x):
    output = model(x)
    output.sum().backward(retain_graph=True)
    return gradients(model, output)


@use
def batched_gradients(model, x):
    return [torch.autograd.functional.jacobian(model, x[0, 0], vectorize=True)]


@use
def forward_mode(model, x):
    dual = torch.autograd.forward_ad
    with dual.dual_level():
        return list(dual.unpack_dual(model(dual.make_dual(x, torch.ones_like(x)))))


@use
def torch_func(model, x):
    def loss(parameters, row):
        return torch.func.functional_call(model.eval(), parameters, row).square().sum()

    parameters = dict(model.named_parameters())
    each = torch.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
    doubled = loss({name: value * 2 for name, value in parameters.items()}, x)
    return [*each.values(), torch.func.jacrev(model)(x[0, 0]), *gradients(model, doubled)]


@use
def tracing(model, x):
    traced = torch.jit.trace(model.eval(), x)
    assert "norm(" not in str(traced.inlined_graph).replace("layer_norm(", "")
    return [traced(x)]


@use
def scripting(model, x):
    model(x)
    return [torch.jit.script(model.first)(x)]


@use
def exporting(model, x):
    programs = [torch.export.export(model.eval(), (x,), strict=strict) for strict in (False, True)]
    sizes = torch.tensor([len(program.graph.nodes) for program in programs])
    return [sizes, *(program.module()(x) for program in programs)]


@use
def symbolic_tracing(model, x):
    from torch.fx.experimental.proxy_tensor import make_fx

    graphs = [torch.fx.symbolic_trace(model.eval()), make_fx(model)(x)]
    return [torch.tensor([len(g.graph.nodes) for g in graphs]), *(graph(x) for graph in graphs)]


@use
def fake_tensors(model, x):
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode(allow_non_fake_inputs=True):
        shape = model(torch.empty(7, 4)).shape
    return [torch.tensor(shape)]


@use
def counting_flops(model, x):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        gradients(model, model(x))
    return [torch.tensor(counter.get_total_flops())]


@use
def sharing_and_tying(model, x):
    model.blocks[1].up = model.blocks[0].up
    model.blocks[1].down.weight = model.blocks[0].down.weight
    return training(model, x)


@use
def freezing_and_thawing(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.blocks.requires_grad_(False)
    trained(model, optimizer)
    model.requires_grad_(True)
    return trained(model, optimizer)


@use
def lazy_parameters(model, x):
    model.head = nn.LazyLinear(2)
    return training(model, x)


@use
def parametrizing_and_pruning(model, x):
    from torch.nn.utils import parametrizations, prune

    gradients(model, model(x))
    parametrizations.weight_norm(model.first)
    prune.l1_unstructured(model.head, "weight", 0.5)
    return training(model, x)


@use
def accumulating(model, x):
    return [gradients(model, model(part)) for part in x][-1]


@use
def hooks_of_its_own(model, x):
    model.first.register_forward_hook(lambda module, args, output: output * 2)
    model.head.register_full_backward_hook(lambda module, into, _: (into[0] * 3,))
    return gradients(model, model(x))


@use
def an_exception_in_forward(model, x):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(5))
    return gradients(model, model(x))


@use
def several_threads(model, x):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(torch.no_grad()(model.eval()), [x * n for n in range(24)]))


@use
def empty_batch(model, x):
    return gradients(model, model(x[:0]))


@pytest.mark.filterwarnings(r"ignore:`torch\.jit\.\w+` is (deprecated|not supported)")
@pytest.mark.parametrize("busy", [False, True], ids=["closed", "watched and trapped"])
@pytest.mark.parametrize("name", USES)
def test_results_are_bit_identical(rig, name, busy):
    def results(attached):
        torch.manual_seed(1)
        model = models.Net()
        if attached:
            rig.attach(model, trap=busy)
        return [*USES[name](model, models.batch()), torch.get_rng_state()]

    plain = results(attached=False)
    if busy:
        rig.watch("*")
    torch.testing.assert_close(results(attached=True), plain, rtol=0, atol=0)
    assert rig.notes("trap") == []


def test_fused_kernels_and_recurrent_layers_are_left_as_they_are(rig):
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    model, x = nn.ModuleDict({"encoder": encoder, "lstm": nn.LSTM(8, 8)}), torch.randn(2, 5, 8)

    @torch.no_grad()
    def run(model):
        packed = nn.utils.rnn.pack_sequence(list(model["encoder"](x)))
        return model["lstm"](packed)[0].data

    plain = run(model)
    rig.attach(model, trap=True)
    rig.watch("*")
    assert torch.equal(run(model), plain)
    assert torch.equal(run(pickle.loads(pickle.dumps(model))), plain)
    assert "fused kernels" in rig.notices()[-1]


@pytest.mark.filterwarnings(r"ignore:`torch\.jit\.\w+` is (deprecated|not supported)")
def test_a_scripted_model_shows_its_output_and_parameters(rig):
    model = torch.jit.script(models.mlp())
    rig.attach(model, trap=True)
    rig.watch("*")
    model(models.batch()).sum().backward()
    assert {"output", "output/grad", "a.weight", "b.bias/grad"} <= {e.name for e in rig.events()}
    assert "Nothing came from act in step 0" in rig.notices()[-1]


def test_a_copy_is_not_attached(rig):
    model = models.mlp()
    rig.attach(model)
    rig.watch("*")
    copy.deepcopy(model)(models.batch()).sum().backward()
    assert rig.events() == []


def test_neither_the_model_nor_its_activations_are_kept_alive(rig):
    from torch.multiprocessing.reductions import StorageWeakRef

    model, storages = models.Net(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.blocks[0].inline = lambda x: storages.append(StorageWeakRef(x.untyped_storage())) or x
    rig.attach(model, optimizer=optimizer, trap=True)
    rig.watch("*")
    gc.disable()
    try:
        kept_loss = model(models.batch()).sum()
        kept_loss.backward()
        optimizer.step()
        with torch.no_grad():
            model(models.batch())
        assert [storage.expired() for storage in storages] == [True, True]
    finally:
        gc.enable()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
def test_forked_loader_workers_neither_hang_nor_send(rig):
    model = models.mlp()
    rig.attach(model, trap=True)
    rig.watch("act")
    rig.watch("raw")

    def collate(rows):
        gc.collect(0)
        return model(rig.dbg.tap("raw", torch.stack(rows))).detach()

    loader = torch.utils.data.DataLoader(
        torch.ones(8, 4), 2, collate_fn=collate, num_workers=2, multiprocessing_context="fork"
    )
    assert len(list(loader)) == 4
    model(torch.ones(4))
    assert [(event.name, event.shape) for event in rig.events()] == [("act", (6,))]
