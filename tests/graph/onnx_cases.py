"""Runs ONNX's own node test cases on ONNX Runtime and on the executor, and prints JSON.

python -m tests.graph.onnx_cases
"""

import asyncio
import json
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

from dbgstream._core.errors import Error
from dbgstream.graph import Executor, Graph


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def same(found, expected, case):
    if expected is None or found is None:
        return found is expected
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(same, found, expected, [case] * len(found)))
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape:
        return False
    if expected.dtype.kind in "OU":
        texts = [x.decode() if isinstance(x, bytes) else x for x in found.flat]
        return texts == list(expected.flat)
    close = np.allclose(found.astype(float), expected.astype(float), case.rtol, case.atol, True)
    return close and found.dtype == expected.dtype


async def passes(case, run):
    names = [value.name for value in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        results = await run(dict(zip(names, map(plain, inputs), strict=False)))
        if not same(results, list(map(plain, outputs)), case):
            return False
    return True


async def runtime_passes(case):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1

    async def run(feeds):
        return session.run(None, feeds)

    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
        return await passes(case, run)
    except Exception:
        return False


async def our_failure(case, path):
    onnx.save(case.model, path)
    try:
        graph = Graph.load(path)
        executor = Executor(graph)
        right = await passes(case, lambda feeds: executor.run(graph.outputs, feeds))
    except Error as error:
        return str(error)[:300]
    return None if right else "wrong result"


async def main():
    warnings.simplefilter("ignore")  # the cases overflow on purpose
    report = {"runtime passes": 0, "failures": {}}
    with tempfile.TemporaryDirectory() as directory:
        for case in collect_testcases(None):
            if await runtime_passes(case):
                report["runtime passes"] += 1
                if failure := await our_failure(case, Path(directory, "case.onnx")):
                    report["failures"][case.name] = failure
    json.dump(report, sys.stdout, indent=1)


if __name__ == "__main__":
    asyncio.run(main())
