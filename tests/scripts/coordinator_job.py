"""A loop of the user's own under any strategy. It prints a digest of its variables and slots."""

import argparse
import hashlib
import importlib
import os
import time

import numpy as np
import tensorflow as tf

import reknit

parser = argparse.ArgumentParser()
parser.add_argument("--keras", default="keras")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--rows", type=int, default=11)
parser.add_argument("--parts", type=int)
parser.add_argument("--hold-at", type=int)
parser.add_argument("--timeout", default="10m")
parser.add_argument("--init-from")
args = parser.parse_args()
keras = importlib.import_module(args.keras)
partitioner = args.parts and tf.distribute.experimental.partitioners.FixedShardsPartitioner(args.parts)
strategy = reknit.tensorflow.strategy(partitioner=partitioner)
is_async = isinstance(strategy, tf.distribute.ParameterServerStrategy)
coordinator = is_async and tf.distribute.coordinator.ClusterCoordinator(strategy)

with strategy.scope():
    layers = [keras.layers.Embedding(args.rows, 64), keras.layers.Dense(5), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input([2], dtype="int32"), *layers])
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)
    completed = tf.Variable(
        0, dtype=tf.int64, trainable=False, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA
    )


def on_replica():
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(tf.constant([[0, 10], [4, 7]])) - 1))
    optimizer.apply_gradients(
        zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables, strict=True)
    )
    completed.assign_add(1)
    return loss


def digest():
    """Of the sorted values, which do not depend on how the variables are partitioned."""
    values = [np.asarray(each.numpy()).ravel() for each in (*model.variables, *optimizer.variables)]
    floats = np.sort(
        np.concatenate(
            [each for each in values if each.dtype == np.float32 and len(each) > 1 - bool(args.parts)]
        )
    )
    return hashlib.sha256(
        floats.tobytes() + model(tf.constant([[0, 10], [4, 7]])).numpy().round(4).tobytes()
    ).hexdigest()[:16]


def peak_memory():
    with open("/proc/self/status") as status:
        return int(status.read().partition("VmHWM:")[2].split()[0]) * 1024


step = tf.function(lambda: strategy.run(on_replica))
before = peak_memory()
with reknit.Run(
    {"model": model, "optimizer": optimizer, "completed": completed},
    save_every=5,
    timeout=args.timeout,
    init_from=args.init_from,
) as run:
    print(f"from {run.step} with {int(completed.numpy())} completed and {digest() if args.rows < 100 else 0}")
    for number in run.steps(args.steps):
        if number == args.hold_at and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            print(f"held at {number} with {digest()}")
            while not os.path.exists("go"):
                time.sleep(0.02)
        run.log(loss=coordinator.schedule(step) if coordinator else step())
print(f"the chief grew by {peak_memory() - before}")
print(f"ended at {run.step} with {int(completed.numpy())} completed and {digest() if args.rows < 100 else 0}")
