"""A byte-level transformer in Keras that survives any interruption.

reknit run --dir runs/keras -n 2 examples/keras_lm.py [--text FILES]
"""

import argparse
import hashlib
from pydoc_data import topics

import keras
import tensorflow as tf
from keras import layers

import reknit

CONTEXT, WIDTH, GLOBAL_BATCH = 64, 64, 32


class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(name="table", shape=shape[1:], initializer="zeros")

    def call(self, x):
        return x + self.table


def build_model():
    tokens = keras.Input([CONTEXT], dtype="int32")
    x = Positions()(layers.Embedding(256, WIDTH)(tokens))
    for _ in range(2):
        y = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, WIDTH // 4, dropout=0.1)(y, y, use_causal_mask=True)
        y = layers.Dense(4 * WIDTH, activation="relu")(layers.LayerNormalization()(x))
        x += layers.Dropout(0.1)(layers.Dense(WIDTH)(y))
    return keras.Model(tokens, layers.Dense(256)(layers.LayerNormalization()(x)))


parser = argparse.ArgumentParser()
parser.add_argument("--text", default=topics.__file__, help="files or a URL; default: Python's reference")
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()

strategy = reknit.tensorflow.strategy()
keras.utils.set_random_seed(0)
with strategy.scope():
    model = build_model()
    optimizer = keras.optimizers.AdamW(3e-3)
    optimizer.build(model.trainable_variables)


def encode(batch):
    windows = tf.io.decode_raw(tf.strings.strip(batch), tf.uint8, fixed_length=CONTEXT + 1)
    return tf.cast(windows, tf.int32)


lines = reknit.Records(args.text, format="text", global_batch_size=GLOBAL_BATCH, shuffle=True)
batches = iter(strategy.distribute_datasets_from_function(lambda _: lines.to_tf_dataset(encode)))


def replica_step(windows):
    with tf.GradientTape() as tape:
        logits = model(windows[:, :-1], training=True)
        losses = keras.losses.sparse_categorical_crossentropy(windows[:, 1:], logits, from_logits=True)
        loss = tf.reduce_mean(losses) / strategy.num_replicas_in_sync
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


@tf.function
def train_step(windows):
    return strategy.reduce("SUM", strategy.run(replica_step, [windows]), axis=None)


with reknit.Run({"model": model, "optimizer": optimizer, "data": lines}, save_every=25) as run:
    for step in run.steps(args.steps):
        loss = train_step(next(batches))
        run.log(loss=loss)
        if run.is_chief and step % 20 == 0:
            print(f"step {step} loss {float(loss):.3f}")

if run.is_chief:
    weights = b"".join(each.numpy().tobytes() for each in model.trainable_variables)
    print(f"weights {hashlib.sha256(weights).hexdigest()[:16]}")
