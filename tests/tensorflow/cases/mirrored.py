"""Two replicas, each with eight rows. The second gets a negative amount."""

import keras
import numpy as np
import tensorflow as tf

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


class Root(keras.layers.Layer):
    def call(self, amounts):
        return tf.sqrt(amounts)  # culprit


keras.utils.set_random_seed(0)
data = np.random.uniform(1, 2, (96, 4)).astype("float32")
data[3 * 16 + 8 + 5, 0] = -1
with strategy.scope():
    model = keras.Sequential([keras.Input((4,)), Root(), keras.layers.Dense(1)])
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)


def replica_step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(x) ** 2) / 16
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


@tf.function
def train_step(x):
    return strategy.reduce("SUM", strategy.run(replica_step, (x,)), None)


batches = tf.data.Dataset.from_tensor_slices(data).batch(16)
losses = [float(train_step(x)) for x in strategy.experimental_distribute_dataset(batches)]
weights = model.weights
