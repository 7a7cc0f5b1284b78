"""Graphs for TensorFlow to build. Each case takes the module `tf` and returns tensors."""

import ml_dtypes
import numpy as np

ODD = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1.5, 0.1, 30.0, -100.0, np.inf, -np.inf, np.nan]
CASES = {}


def floats(*shape, dtype="float32"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def ints(*shape, dtype="int32"):
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)


def words(text):
    return text.split()


def case(function):
    CASES[function.__name__] = function
    return function


def raw(op, *variants):
    """One call of the raw op for each mapping of arguments."""
    CASES[op] = lambda tf: [getattr(tf.raw_ops, op)(**arguments) for arguments in variants]


_SPECIAL = np.array(ODD, "float32")
_FLOAT_INPUTS = [_SPECIAL, floats(3, 4, dtype="float64"), floats(5, dtype="float16"), np.float32(2)]
_FLOAT_INPUTS.append(floats(6, dtype=ml_dtypes.bfloat16))
_FLOAT_PAIRS = [(_SPECIAL[:, None], _SPECIAL), (floats(2, 1, 3), floats(4, 1)), (3.0, 2.0)]
_INT_PAIRS = [(ints(9, 1), np.int32([-4, -1, 2, 7])), (np.int64(-7), np.int64(2))]
_INT_PAIRS.append((np.uint8([200, 7]), np.uint8([100, 9])))

for name in words(
    "Sqrt Rsqrt Reciprocal Inv Exp Expm1 Log Log1p Sin Cos Tan Tanh Sigmoid Erf Erfc Floor Ceil "
    "Rint Round IsNan IsInf IsFinite"
):
    raw(name, *({"x": x} for x in _FLOAT_INPUTS[: 2 if name == "Rint" else 5]))
for name in ("Neg", "Abs", "Sign", "Square", "ZerosLike", "OnesLike"):
    raw(name, *({"x": x} for x in [*_FLOAT_INPUTS, ints(7)]))
for name in ("Relu", "Relu6", "Elu", "Selu", "Softplus", "Softsign", "LeakyRelu"):
    raw(name, *({"features": x} for x in _FLOAT_INPUTS))
for name in ("Softmax", "LogSoftmax"):
    masked = np.float32([[0, -np.inf], [-np.inf, -np.inf], [1e4, -1e4]])
    raw(name, *({"logits": x} for x in (floats(2, 3, 5), masked, floats(0, 3))))
for name in words(
    "Add AddV2 Sub Mul Div FloorDiv FloorMod TruncateDiv Maximum Minimum Less LessEqual Greater "
    "GreaterEqual Equal NotEqual"
):
    raw(name, *({"x": x, "y": y} for x, y in _FLOAT_PAIRS + _INT_PAIRS))
for name in ("TruncateMod", "Mod", "SquaredDifference"):
    raw(name, *({"x": x, "y": y} for x, y in _FLOAT_PAIRS + _INT_PAIRS[:2]))
for name in ("RealDiv", "Atan2"):
    raw(name, *({"x": x, "y": y} for x, y in _FLOAT_PAIRS))
raw("DivNoNan", {"x": _SPECIAL[:, None], "y": np.float32([0, -0.0, 2])})
raw("Pow", {"x": floats(4, 1), "y": np.float32([0, 2, 0.5, -1])}, {"x": ints(5), "y": 3})
for name in ("LogicalAnd", "LogicalOr"):
    raw(name, {"x": [[True], [False]], "y": [True, False]}, {"x": True, "y": False})
raw("LogicalNot", {"x": [True, False]}, {"x": True})
raw("Select", {"condition": [True, False], "x": floats(2, 3), "y": -floats(2, 3)})
raw("SelectV2", {"condition": [True, False, True], "t": floats(2, 3), "e": 0.0})
raw("ClipByValue", {"t": floats(9), "clip_value_min": -0.5, "clip_value_max": 0.2})
raw("AddN", {"inputs": [floats(2, 2)] * 3}, {"inputs": [ints(2)]})
raw(
    "Cast",
    *({"x": np.float32([0, 1.7, 2.5, 100]), "DstT": to} for to in (3, 4, 9, 10, 14, 19, 8)),
    {"x": np.complex64([1 + 2j]), "DstT": 1},
    {"x": [True, False], "DstT": 1},
    {"x": np.int32([300, -1]), "DstT": 4},
)
raw(
    "MatMul",
    {"a": floats(90, 70), "b": floats(70, 4)},
    {"a": ints(3, 2), "b": ints(4, 3), "transpose_a": True, "transpose_b": True},
    {"a": floats(2, 3, dtype=ml_dtypes.bfloat16), "b": floats(3, 2, dtype=ml_dtypes.bfloat16)},
)
raw("BatchMatMul", {"x": floats(2, 3, 4), "y": floats(2, 3, 5), "adj_x": True})
raw("BatchMatMulV2", {"x": floats(2, 1, 3, 4), "y": floats(3, 5, 4), "adj_y": True})
raw("Einsum", {"inputs": [floats(2, 3, 4), floats(4, 5)], "equation": "...c,cd->...d"})

_AXES = [{"axis": axis, "keep_dims": keep} for axis in (-1, [0, 2], []) for keep in (False, True)]
for name in ("Sum", "Mean", "Prod", "Max", "Min"):
    inputs = (floats(2, 3, 4), ints(2, 3, 4), floats(2, 3, 0), _SPECIAL[1:].reshape(2, 3, 2))
    raw(name, *({"input": x, **axes} for x in inputs for axes in _AXES))
for name in ("All", "Any"):
    raw(name, *({"input": ints(2, 3, 4) > -5, **axes} for axes in _AXES))
for name in ("ArgMax", "ArgMin"):
    _pairs = np.stack(np.meshgrid(_SPECIAL, _SPECIAL), -1)
    inputs = (floats(3, 4), ints(30), _SPECIAL[::-1], _pairs, _pairs.astype(ml_dtypes.bfloat16))
    raw(name, *({"input": x, "dimension": -1} for x in inputs))
raw(
    "Cumsum",
    *({"x": ints(3, 4), "axis": 1, "exclusive": n > 1, "reverse": n % 2 > 0} for n in range(4)),
)
raw("TopKV2", {"input": ints(3, 30), "k": 5}, {"input": floats(4), "k": 0})

_CUBE, _WORDS = floats(4, 5, 6), np.array([b"a", b"\xff\0", b""], object)
for name in ("Shape", "Size", "Rank", "Identity", "StopGradient", "Snapshot", "PreventGradient"):
    raw(name, {"input": _CUBE}, {"input": 3})
for name in ("ShapeN", "IdentityN"):
    raw(name, {"input": [_CUBE, floats(2)]}, {"input": [_CUBE]})
raw("PlaceholderWithDefault", {"input": floats(2), "shape": [None]})
raw("EnsureShape", {"input": _CUBE, "shape": [None, 5, 6]})
raw("CheckNumerics", {"tensor": _CUBE, "message": "fine"})
raw("Fill", {"dims": [2, 3], "value": 1.5}, {"dims": [2], "value": "ab"})
raw(
    "Range",
    *(
        {"start": a, "limit": b, "delta": c}
        for a, b, c in [(0, 7, 2), (5, -5, -3), (0.0, 1.0, 0.1)]
    ),
)
raw("Reshape", {"tensor": _CUBE, "shape": [-1, 10]}, {"tensor": [1], "shape": np.int32([])})
raw("ExpandDims", {"input": _CUBE, "axis": -1}, {"input": 2, "axis": 0})
raw("Squeeze", {"input": floats(1, 3, 1)}, {"input": floats(1, 3, 1), "axis": [-1]})
raw("Transpose", {"x": _CUBE, "perm": [2, 0, 1]})
raw("ReverseV2", {"tensor": _CUBE, "axis": [0, -1]})
raw("BroadcastTo", {"input": floats(3, 1), "shape": [2, 3, 4]})
raw("Tile", {"input": ints(2, 3), "multiples": [2, 3]})
raw(
    "ConcatV2",
    {"values": [_CUBE, floats(4, 2, 6)], "axis": -2},
    {"values": [_WORDS] * 2, "axis": 0},
)
raw("Pack", {"values": [_CUBE] * 2, "axis": -1}, {"values": [1, 2]}, {"values": ["a", "b"]})
raw("Unpack", {"value": _CUBE, "num": 5, "axis": 1}, {"value": _WORDS, "num": 3})
raw("Split", {"axis": 2, "value": _CUBE, "num_split": 3}, {"axis": 0, "value": [1], "num_split": 1})
raw("SplitV", {"value": _CUBE, "size_splits": [1, -1, 2], "axis": -1, "num_split": 3})
raw("Pad", {"input": ints(2, 2), "paddings": [[1, 0], [2, 3]]})
raw("PadV2", {"input": ints(2, 2), "paddings": [[1, 0], [2, 3]], "constant_values": 7})
raw(
    "MirrorPad",
    *(
        {"input": ints(3, 3), "paddings": [[1, 2], [2, 0]], "mode": m}
        for m in ("REFLECT", "SYMMETRIC")
    ),
)
raw("Slice", {"input": _CUBE, "begin": [1, 0, 2], "size": [2, -1, 0]})
raw("Gather", {"params": _CUBE, "indices": [[3, 0]]})
raw(
    "GatherV2",
    {"params": _CUBE, "indices": [[4, 0]], "axis": -2},
    {"params": _WORDS, "indices": 1, "axis": 0},
    {"params": _CUBE, "indices": abs(ints(4, 2)) % 5, "axis": 2, "batch_dims": 1},
)
raw("GatherNd", {"params": _CUBE, "indices": [[[0, 1], [3, 4]]]})
raw(
    "OneHot",
    *(
        {"indices": [[0, -1], [2, 5]], "depth": 3, "on_value": 2.0, "off_value": -1.0, "axis": a}
        for a in (-1, 0, 1)
    ),
)
raw("Where", {"condition": ints(3, 4) > 0})


@case
def StridedSlice(tf):
    x = tf.constant(_CUBE)
    return [x[1], x[-1, 2, 3], x[::-1, 1:-1:2], x[..., None, 0], x[None, 9:, :-9], x[3:0:-2]]


_IMAGE, _EXPLICIT = floats(2, 9, 8, 4), {"explicit_paddings": [0, 0, 1, 0, 2, 1, 0, 0]}
_GEOMETRY = [
    {"padding": padding, "strides": [1, *strides, 1]}
    for padding in ("SAME", "VALID")
    for strides in ((1, 1), (2, 2), (3, 3))
]
_PADDED = [*_GEOMETRY, {"padding": "EXPLICIT", "strides": [1, 1, 1, 1], **_EXPLICIT}]
raw(
    "Conv2D",
    *({"input": _IMAGE, "filter": floats(3, 2, 4, 5), **where} for where in _PADDED),
    {"input": _IMAGE, "filter": floats(2, 3, 4, 5), **_GEOMETRY[0], "dilations": [1, 2, 3, 1]},
    {"input": _IMAGE, "filter": floats(2, 3, 4, 5), "padding": "SAME", "strides": [1, 3, 2, 1]},
    {"input": _IMAGE, "filter": floats(3, 3, 2, 6), **_GEOMETRY[1]},
)
raw(
    "DepthwiseConv2dNative",
    *({"input": _IMAGE, "filter": floats(3, 2, 4, 2), **where} for where in _PADDED),
)


@case
def Conv2DBackpropInput(tf):
    weights = floats(3, 2, 4, 5)
    return [
        tf.raw_ops.Conv2DBackpropInput(
            input_sizes=_IMAGE.shape,
            filter=weights,
            out_backprop=tf.raw_ops.Conv2D(input=_IMAGE, filter=weights, **where) / 4,
            **where,
        )
        for where in _PADDED
    ]


_SAMPLING = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
for name in ("ResizeBilinear", "ResizeNearestNeighbor"):
    raw(
        name,
        *(
            {"images": x, "size": size, **sampling}
            for x in (_IMAGE, ints(1, 3, 4, 2))
            for size in ([18, 16], [5, 7], [1, 3])
            for sampling in _SAMPLING
        ),
    )
_MARGINS = [([2, 3], [[1, 0], [2, 2]]), ([5], [[0, 1]])]
raw("SpaceToBatchND", *({"input": _IMAGE, "block_shape": b, "paddings": m} for b, m in _MARGINS))
raw(
    "BatchToSpaceND",
    *({"input": ints(30, 2, 3, 2), "block_shape": b, "crops": m} for b, m in _MARGINS),
)
for name in ("SpaceToDepth", "DepthToSpace"):
    raw(name, {"input": floats(2, 4, 6, 8), "block_size": 2})
raw(
    "MatrixBandPart",
    *(
        {"input": x, "num_lower": lower, "num_upper": upper}
        for x in (_CUBE, _CUBE > 0)
        for lower, upper in ((-1, 0), (1, 2), (0, -1))
    ),
)
raw("MaxPool", *({"input": _IMAGE, "ksize": [1, 3, 3, 1], **where} for where in _PADDED))
_HOLED = np.where(floats(*_IMAGE.shape) > 0, np.nan, _IMAGE)
raw("MaxPool", *({"input": _HOLED, "ksize": [1, 2, 2, 1], **where} for where in _GEOMETRY))
raw("AvgPool", *({"value": _IMAGE, "ksize": [1, 3, 2, 1], **where} for where in _GEOMETRY))
raw(
    "BiasAdd",
    {"value": _IMAGE, "bias": floats(4)},
    {"value": _IMAGE, "bias": floats(9), "data_format": "NCHW"},
)


@case
def batch_norm(tf):
    moments = {"mean": floats(4), "variance": abs(floats(4)), "is_training": False}
    ops = (tf.raw_ops.FusedBatchNorm, tf.raw_ops.FusedBatchNormV2, tf.raw_ops.FusedBatchNormV3)
    return [op(x=_IMAGE, scale=floats(4), offset=-floats(4), **moments)[:3] for op in ops]


@case
def constants(tf):
    names = "float32 float64 float16 bfloat16 int8 uint8 int16 uint16 int32 uint32 int64 uint64"
    names += " complex64 complex128"
    listed = [tf.constant(x, name, [2, 2]) for name in names.split() for x in (3, [1, 2, 3, 4])]
    short = tf.compat.v1.constant([1.5, -2], shape=[5])
    rest = [-1, -(2**40), True, [True, False], "é", _WORDS, floats(0, 2), np.float16(-2), -0.0]
    return [listed, short, tf.zeros([3, 2]), *map(tf.constant, rest)]


def _collatz(tf, start):
    def step(n, count):
        return tf.cond(tf.equal(n % 2, 0), lambda: n // 2, lambda: 3 * n + 1), count + 1

    return tf.while_loop(lambda n, _: n > 1, step, [start, 0])


def _flow(tf):
    weights = tf.constant(floats(3, 3))

    def outer(i, x):
        inner = tf.while_loop(
            lambda j, _: j < i, lambda j, y: (j + 1, tf.tanh(y @ weights)), [0, x]
        )
        return i + 1, inner[1] + 1

    growing = tf.while_loop(
        lambda x: tf.size(x) < 9,
        lambda x: [tf.concat([x, x], 0)],
        [tf.constant([1])],
        [tf.TensorShape([None])],
    )
    with tf.control_dependencies([tf.Assert(tf.size(weights) > 0, ["empty"]), tf.no_op()]):
        nested = tf.while_loop(lambda i, _: i < 4, outer, [0, floats(2, 3)])
    return [nested, growing, _collatz(tf, tf.constant(27)), _collatz(tf, tf.constant(1))]


@case
def functional_control_flow(tf):
    return [_flow(tf), tf.function(lambda x: _collatz(tf, x), autograph=False)(tf.constant(6))]


@case
def dataflow_control_flow(tf):
    tf.compat.v1.disable_control_flow_v2()
    try:
        return _flow(tf)
    finally:
        tf.compat.v1.enable_control_flow_v2()


@case
def tensor_lists(tf):
    rows = tf.constant(floats(5, 3))
    written = tf.TensorArray("float32", 3, element_shape=[3]).write(1, rows[0])
    grown = tf.TensorArray("float32", 0, dynamic_size=True).write(1, rows[0])
    scanned = tf.scan(lambda total, row: tf.tanh(total + row), rows)
    return [tf.map_fn(tf.nn.softmax, rows), scanned, written.stack(), grown.size(), grown.stack()]
