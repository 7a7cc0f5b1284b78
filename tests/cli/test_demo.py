import httpx
import numpy as np

import dbgstream
from dbgstream._cli.demo_model import _build
from dbgstream.graph import Executor
from tests.cli.support import cli_json


def test_the_story(spawn, serve):
    serve()  # the demo must neither need nor disturb the user's own listener
    demo = spawn("demo")
    first = float(demo.expect(r"Nothing is listening.*\nstep 0: loss (\S+),")[1])
    demo.expect(r"Every gate is closed, so 0 were sent")
    demo.expect(r"step 25 +layer2/sigmoid +float32\[32,16\] +min")
    demo.expect(r"Paused at step 40 on layer2/sigmoid.*\n\d+ NaN, all within \[5, ")
    assert np.isfinite(float(demo.expect(r"Replaced.*\nstep 40: loss (\S+),")[1]))
    last, accuracy = demo.expect(r"finishes.\nstep 89: loss (\S+), accuracy (\d+)%").groups()
    demo.expect("Steps lost to a NaN: 0. Tensors dropped: 0.")
    assert demo.wait() == 0
    assert float(last) < first / 3
    assert int(accuracy) >= 90
    assert cli_json("status")["jobs"] == []


async def test_the_gradients_are_those_of_the_loss():
    graph, (_, loss, *gradients) = _build(stable=False)
    random = np.random.default_rng(1)
    feeds = {x.name: random.uniform(-1, 1, x.shape).astype("f4") for x in graph.inputs}
    parameters = [name for name in feeds if "/" in name]
    executor = Executor(graph)
    for name, gradient in zip(parameters, await executor.run(gradients, feeds), strict=True):
        nudge = (1e-3 * np.sign(gradient)).astype("f4")
        up, down = [
            await executor.run(loss, feeds | {name: feeds[name] + d}) for d in (nudge, -nudge)
        ]
        # The gradients are of the sum over the batch, and the loss is the mean.
        np.testing.assert_allclose(32 * (up - down) / 2, (gradient * nudge).sum(), rtol=0.05)


async def test_the_web_demo_runs_until_someone_repairs_it(spawn):
    demo = spawn("demo", "--web")
    link = demo.expect(r"(http://127\.0\.0\.1:\d+/\?token=\S+)\n")[1]
    assert "<html" in httpx.get(link, follow_redirects=True, trust_env=False).text
    url = demo.expect(r"--url (\S+)")[1]
    async with dbgstream.Client(url) as client, client.breakpoints("*", when="nan") as pauses:
        assert [run.run for run in await client.runs()] == ["reference", "demo"]
        pause = await anext(pauses)
        assert pause.event.name == "layer2/sigmoid"
        await pause.resume(value=np.nan_to_num(pause.event.value))
    demo.expect(rf"step {pause.event.step}: loss 0\.\d+.*your edit saved this step")
    assert demo.stop() == 0
