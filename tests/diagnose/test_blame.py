"""The rules and the words, on records made by hand. No framework is needed."""

import math

import pytest

from dbgstream._core.finding import Exhibit, Operand
from dbgstream._diagnose.blame import Kind, blame
from dbgstream._diagnose.record import INPUT, LOSS, Line, Op, Origin, Scope, StepRecord, Value
from dbgstream._diagnose.wording import describe, ranks_text, rows_text, who

NAN, INF, NEG = {"nan": True}, {"pos_inf": True}, {"neg_inf": True}
LAYER, HEAD = Scope("layer", "Linear"), Scope("head", "Head")


def made(name, bad, *inputs, scope=LAYER, rows=(), **fields):
    """The result of an op, which comes after those that made its inputs."""
    after = max((value.op.position for value in inputs if value.op), default=0) + 1
    op = Op(name, scope, inputs=list(inputs), **{"position": after, **fields})
    return Value(**bad, op=op, name=f"{name} result", rows=rows)


def cause_of(harm, batch_rows=0):
    return blame(StepRecord(5, "forward", harm, batch_rows))


def finding_of(harm, pass_="forward", step=5):
    record = StepRecord(step, pass_, harm)
    return describe(record, blame(record))


def test_nan_is_followed_to_the_op_that_made_it():
    cause = cause_of(made("mean", NAN, made("add", NAN, made("log", NAN, scope=HEAD))))
    assert (cause.kind, cause.op.name, cause.scope) == (Kind.NAN, "log", HEAD)
    assert [op.name for op in cause.path] == ["add", "mean"]


def test_the_older_of_two_nans_is_followed():
    harm = made("add", NAN, made("sqrt", NAN, position=7), made("log", NAN, position=3))
    assert cause_of(harm).op.name == "log"


@pytest.mark.parametrize(("first", "named"), [(Origin.PARAMETER, "first"), (Origin.DATA, "second")])
def test_of_many_bad_weights_the_first_that_ran_is_named(first, named):
    harm = Value(**NAN, origin=first, name="first")
    for name in ("second", "third"):
        weight = Value(**NAN, origin=Origin.PARAMETER, name=name)
        harm = made("linear", NAN, weight, made("relu", NAN, harm))
    cause = cause_of(harm)
    assert (cause.kind, cause.value.name) == (Kind.PARAMETER, named)


def test_an_infinity_beside_a_nan_is_not_followed():
    harm = made("add", NAN, made("exp", INF, position=1), made("log", NAN, position=3))
    assert cause_of(harm).op.name == "log"


def test_an_overflow_is_blamed_for_the_nan_that_it_becomes():
    harm = made("div", NAN, made("sum", INF, made("exp", INF)), line=Line("a.py", 12))
    finding = finding_of(harm)
    assert (finding.cause, finding.culprit.op) == ("overflow", "exp")
    assert finding.summary == "exp in layer (Linear) overflowed to infinity."
    place = "div in layer (Linear), line 12 of a.py"
    assert finding.details == (f"The infinity became NaN in {place}.",)


@pytest.mark.parametrize(
    "mask",
    [made("masked_fill", NEG, fills=True), Value(**NEG, is_mask=True), made("log", NEG)],
    ids=["filled", "known", "log of zeros"],
)
def test_a_mask_is_not_blamed_for_a_row_that_it_covers(mask):
    finding = finding_of(made("softmax", NAN, made("add", NEG, mask)))
    assert (finding.cause, finding.culprit.op) == ("nan", "softmax")
    assert "A row is masked whole" in finding.details[0]


def test_an_overflow_is_blamed_though_it_meets_a_mask():
    mask, scores = made("masked_fill", NEG, fills=True), made("matmul", INF, position=4)
    assert cause_of(made("softmax", NAN, made("add", INF | NEG, mask, scores))).op.name == "matmul"
    assert cause_of(made("add", NAN, mask, scores)).op.name == "matmul"
    assert cause_of(made("softmax", NAN, made("matmul", NEG))).op.name == "matmul"


def test_a_log_of_zero_is_no_mask_to_an_op_that_takes_none():
    finding = finding_of(made("mul", NAN, made("log", NEG)))
    assert finding.summary == "log in layer (Linear) gave an infinity."


def test_a_mask_that_reaches_the_loss_is_blamed_on_the_op_that_turned_it():
    logits = made("add", NEG, made("masked_fill", NEG, fills=True))
    finding = finding_of(made("mul", INF, made("cross_entropy", INF, logits, scope=Scope(LOSS))))
    assert (finding.culprit.op, finding.module) == ("cross_entropy", LOSS)
    assert "class whose logit is masked" in finding.details[0]


@pytest.mark.parametrize(
    ("origin", "cause", "module", "summary"),
    [
        (Origin.DATA, "data", INPUT, "the input data is to blame: x held NaN before it was used."),
        (Origin.PARAMETER, "parameter", "layer", "x already held NaN when layer (Linear) ran."),
        (Origin.RANK, "received", "layer", "x held NaN when it came from another rank."),
        (Origin.UNSEEN, "unseen", "layer", "x already held NaN when it was first seen."),
    ],
)
def test_a_value_from_outside_has_no_culprit(origin, cause, module, summary):
    finding = finding_of(made("linear", NAN, Value(**NAN, origin=origin, name="x")))
    assert (finding.cause, finding.module, finding.summary) == (cause, module, summary)
    assert finding.culprit is None


@pytest.mark.parametrize("step", [0, 1])
def test_only_a_parameter_of_the_first_step_was_bad_from_the_start(step):
    harm = made("linear", NAN, Value(**NAN, origin=Origin.PARAMETER))
    assert ("from the start" in str(finding_of(harm, step=step))) == (step == 0)


def test_code_that_prepares_data_belongs_to_the_input():
    scaled = made("div", NAN, scope=Scope(LOSS), prepares_data=True)
    cause = cause_of(made("linear", NAN, scaled))
    assert (cause.kind, cause.scope.module, cause.op.name) == (Kind.NAN, INPUT, "div")
    filled = made("full", NAN, scope=Scope(LOSS), prepares_data=True, fills=True)
    assert cause_of(made("linear", NAN, filled)).kind is Kind.DATA


def test_samples_are_the_rows_where_the_fault_first_showed():
    harm = made("batch_norm", NAN, made("log", NAN, rows=(3,)), rows=tuple(range(8)))
    assert cause_of(harm, 8).samples == (3,)
    assert cause_of(made("log", NAN, rows=(0, 1, 2, 3, 4)), 8).samples == ()
    weight = Value(**NAN, origin=Origin.PARAMETER)
    assert cause_of(made("embedding", NAN, weight, rows=(2,)), 8).samples == ()


def test_a_loop_ends_the_walk():
    first = made("a", NAN)
    harm = made("b", NAN, first)
    first.op.inputs.append(harm)
    assert cause_of(harm).op.name == "a"


def test_an_op_is_not_blamed_on_first_sight_unless_its_inputs_were_seen():
    harm = made("", NAN, inputs_seen=False)
    assert cause_of(harm).kind is Kind.NAN
    harm.unseen_before = True
    assert (cause_of(harm).kind, cause_of(harm).scope) == (Kind.UNSEEN, LAYER)
    harm.op.inputs_seen = True
    assert cause_of(harm).kind is Kind.NAN


def test_a_backward_fault_has_the_line_and_operands_of_its_forward_op():
    zero = Operand("float32", (4,), value=0)
    harm = made("sqrt", INF, pass_="backward", line=Line("a.py", 7), operands=(zero,))
    harm.first = math.inf
    finding = finding_of(harm, "backward")
    assert (finding.pass_, finding.culprit.file, finding.culprit.line) == ("backward", "a.py", 7)
    assert finding.culprit.call == "the gradient of sqrt(0) is inf"
    assert "derivative of sqrt is infinite at 0" in finding.details[0]


def test_a_dropped_branch_is_explained():
    harm = made("exp", NAN, made("exp", INF), pass_="backward")
    assert "0 * inf is NaN: mask the op's input" in str(finding_of(harm, "backward"))
    assert "mask the op's input" not in str(finding_of(made("mean", INF, made("exp", INF))))


LOGITS = Operand("float32", (4, 3))


@pytest.mark.parametrize(
    ("op", "bad", "operands", "words"),
    [
        ("cross_entropy", NAN, [LOGITS, Operand("int64", (4,), None, -100, -100)], "(-100)"),
        ("nll_loss", NAN, [LOGITS, Operand("int64", (4,), None, 0, 2)], "weight of 0"),
        ("ctc_loss", INF, [LOGITS], "No CTC alignment"),
        ("mean", NAN, [Operand("float32", (0,))], "mean of an empty tensor"),
        ("std", NAN, [Operand("float32", (1,))], "single element"),
    ],
)
def test_well_known_faults_are_said_plainly(op, bad, operands, words):
    finding = finding_of(made(op, bad, operands=tuple(operands)))
    assert words in finding.details[0] and "overflow" not in finding.summary


@pytest.mark.parametrize(("op", "is_past"), [("matmul", True), ("log", False), ("rsqrt", False)])
def test_only_an_overflow_is_past_the_range_of_float16(op, is_past):
    harm = made(op, INF)
    harm.exhibit = Exhibit("y", "float16", (2,), None)
    assert ("65,504" in str(finding_of(harm))) == is_past


def test_a_module_with_no_known_op_has_no_culprit():
    finding = finding_of(made("", NAN))
    assert finding.culprit is None
    assert finding.summary == "layer (Linear) made NaN from inputs that had none."


def test_places_rows_and_ranks_in_words():
    assert who(Scope(LOSS, "Net", is_model=True)) == "the model (Net)"
    assert who(Scope(LOSS)) == "the code that computes the loss"
    assert rows_text((), (), "x") == ""
    assert rows_text((3,), (41,), "x = 9") == "row 3 of the batch, item 41 of the dataset: x = 9"
    assert rows_text(tuple(range(10)), (), "") == (
        "rows 0, 1, 2, 3, 4, 5, 6, 7 and 2 more of the batch"
    )
    assert [ranks_text(each) for each in ([2, 2], [1, 0], [0, 1, 2], [0, 2, 3])] == [
        *("rank 2", "ranks 0, 1", "ranks 0 to 2", "ranks 0, 2, 3")
    ]
