"""The trap on a CUDA device."""

import math
import warnings

import pytest

import dbgstream
from tests.torch.support import blamed, cli, models, torch


def trained(rig, steps, plant=None, **options):
    torch.manual_seed(0)
    model = models.Net().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if options:
        rig.attach(model, optimizer=optimizer, **options)
    for step in range(steps):
        if plant:
            plant(step, model)
        model(torch.randn(3, 5, 4, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


@pytest.mark.parametrize(
    ("fault", "pass_"), [("log_of_negative", "forward"), ("root_of_zero", "backward")]
)
def test_a_fault_is_found_and_the_replay_leaves_no_trace(rig, fault, pass_):
    def plant(step, model):
        model.blocks[1].spot.function = getattr(models, fault) if step == 3 else None

    def outcome(**options):
        return trained(rig, 5, plant, **options)[0].state_dict(), torch.cuda.get_rng_state()

    plain = outcome()
    torch.testing.assert_close(outcome(trap=True), plain, rtol=0, atol=0, equal_nan=True)
    assert (*blamed(rig.why()), rig.why().reproduced) == (3, "blocks.1.spot", pass_, "nan", True)


@pytest.mark.parametrize("policy", ["continue", "skip"])
def test_a_healthy_step_has_at_most_two_host_reads(rig, policy):
    model, optimizer = trained(rig, 3, trap=True, on_fault=policy)
    x = torch.randn(3, 5, 4, device="cuda")
    with warnings.catch_warnings(record=True, action="always") as seen:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            for _ in range(4):
                model(x).square().mean().backward()
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert 1 <= sum("called a synchronizing" in str(each.message) for each in seen) <= 2


def test_a_step_can_be_captured_in_a_cuda_graph(rig):
    model, x = models.mlp().cuda(), torch.randn(3, 4, device="cuda")
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    rig.attach(model, optimizer=optimizer, trap=True)
    step, stream = models.step_function(model, optimizer), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(x)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(x)
    before = model.a.weight.clone()
    graph.replay()
    assert not torch.equal(before, model.a.weight)
    assert "CUDA graph" in rig.notices()[-1]


def test_a_skip_on_the_device_keeps_the_weights(rig):
    def plant(step, model):
        model.blocks[0].inline = (lambda x: x * math.nan) if step == 2 else None

    model, _ = trained(rig, 4, plant, on_fault="skip")
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert rig.why().action == "skipped"


def test_a_nan_that_trips_a_device_assert_is_reported(tmp_path):
    code = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(4, 1), torch.nn.Sigmoid()).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for value in (1, 1, torch.nan):
    output = model(torch.full((8, 4), value * 1.0, device="cuda"))
    torch.nn.functional.binary_cross_entropy(output, torch.ones_like(output)).backward()
    optimizer.step()
"""
    assert cli("run", "-c", code, cwd=tmp_path).returncode
    with dbgstream.Recording(tmp_path / "dbgstream-runs") as recording:
        finding = dbgstream.why(recording)
    assert (finding.step, "device-side assert" in finding.summary) == (2, True)
