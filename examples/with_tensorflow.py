"""A TensorFlow program that does not import dbgstream: TensorFlow's own debugger sends to it.

dbgstream serve --watch '*'                  # first terminal
python examples/with_tensorflow.py           # second; takes HOST:PORT if not localhost:6064
"""

import sys

import tensorflow.compat.v1 as tf
from tensorflow.python.debug.wrappers.grpc_wrapper import TensorBoardDebugWrapperSession

tf.disable_v2_behavior()

x = tf.constant([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], name="x")
weights = tf.Variable([[0.0], [0.0]], name="weights")
prediction = tf.matmul(x, weights, name="prediction")
loss = tf.reduce_mean(tf.square(prediction - [[1.0], [2.0], [3.0]]), name="loss")
train = tf.train.GradientDescentOptimizer(0.01).minimize(loss)

with tf.Session() as plain:
    plain.run(tf.global_variables_initializer())
    # Despite its name, this wrapper talks to any tfdbg listener, which chooses what is sent.
    session = TensorBoardDebugWrapperSession(
        plain, sys.argv[1] if sys.argv[1:] else "localhost:6064"
    )
    for step in range(3):
        print(f"step {step}: loss {session.run([loss, train])[0]:.6g}")
