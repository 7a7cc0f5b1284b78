import pytest

from tests.graph.scripts import report_of
from tests.graph.tensorflow_cases import CASES

CHECKS = [
    "frozen_keras_models",
    "loops_built_here",
    "ops_are_declared_as_in_tensorflow",
    "kernel_defs_equal_tensorflows",
    "every_op_was_compared",
]


@pytest.mark.peer("tensorflow")
def test_graphs_cross_to_and_from_tensorflow_with_equal_results():
    # One test, since each worker of a parallel run would start TensorFlow again.
    report = report_of("tensorflow_peer", *CHECKS)
    assert_no_problems(report, [*CASES, *CHECKS])


@pytest.mark.peer("tensorflow", "grpc")
def test_tensorflows_debugger_reads_gates_and_pauses_the_executor(tmp_path):
    checks = [
        "dump_loads_with_its_graph",
        "debug_ops_equal_tensorflows",
        "listener_gates_and_pauses",
    ]
    assert_no_problems(report_of("tfdbg_peer", tmp_path, *checks), checks)


def assert_no_problems(report, checks):
    assert list(report) == checks
    problems = [f"{name}: {problem}" for name, problem in report.items() if problem]
    assert not problems, "\n".join(problems)
