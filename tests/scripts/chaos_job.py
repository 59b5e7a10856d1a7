"""torch|keras|fit DATA STEPS PAUSE: trains with dropout, until STEPS or until a file `enough` appears."""

import hashlib
import os
import sys
import time

import numpy as np
from step_records import use_records

import reknit
from reknit.checkpoint.memory.hosts import HostBuffers
from reknit.checkpoint.memory.source import SnapshotSource
from reknit.storage import RetryingStore

framework, data, steps, pause = sys.argv[1:]


records = reknit.Records(data, global_batch_size=24, shuffle=True)
# The ballast makes saves and restores last long enough to be hit.
ballast = np.random.RandomState(int(os.environ["RANK"])).random(500_000)
state = {"ballast": ballast, "sequence": b"", "steps": 0}
# While a save that a step count asked for is in flight, there are no snapshots or step records.
save_every = ("0.5s" if os.environ.get("CHAOS_RESCUES") else 3) if float(pause) else None
has_stepped = False
if os.environ.get("CHAOS_RESCUES"):  # A survivor can stand in only for large tensors that all ranks have.
    use_records()
    ballast[:] = np.random.RandomState(0).random(len(ballast))


def hold_when_asked(owner, method, moment):
    """Between two packs, for as long as a file says, so that a fault can be aimed at that moment."""
    inner = getattr(owner, method)

    def held(store, key, *arguments):
        result = inner(store, key, *arguments)
        is_data = owner is SnapshotSource or key.startswith("packs/")
        if is_data and (method == "put" or not has_stepped) and os.path.exists(moment):
            print(f"held in a {moment}", flush=True)
            while os.path.exists(moment):
                time.sleep(0.01)
        return result

    setattr(owner, method, held)


hold_when_asked(RetryingStore, "put", "save")
hold_when_asked(RetryingStore, "read", "restore")
hold_when_asked(SnapshotSource, "read", "restore")
if os.path.exists("flipped"):  # Only a restore from the checkpoint reads the damage.
    HostBuffers.offers = lambda buffers: []


def rows_of(batch):
    state["sequence"] = hashlib.sha256(b"\n".join([state["sequence"], *batch])).digest()
    return np.array([line.split() for line in batch], np.float32)


def end_step():
    """Returns whether to stop."""
    global has_stepped
    if not has_stepped:
        print(f"went on from {state['steps']} at {time.monotonic()}", flush=True)
    has_stepped = True
    state["ballast"] += 1
    state["steps"] += 1
    time.sleep(float(pause))
    return os.path.exists("enough") if float(pause) else state["steps"] == int(steps)


def loop(model, optimizer, train):
    state.update(model=model, optimizer=optimizer, data=records)
    with reknit.Run(state, save_every=save_every) as run:
        for _ in run.steps(10**9):
            run.log(loss=train(rows_of(next(records))))
            if end_step():
                run.stop()


def with_torch():
    import torch
    from torch import nn

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(torch.distributed.get_rank())
    layers = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(0.3), nn.Linear(64, 1))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters())

    def train(rows):
        optimizer.zero_grad()
        loss = (model(torch.from_numpy(rows)) - torch.from_numpy(rows[:, :1])).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    loop(model, optimizer, train)
    return [each.numpy() for each in model.state_dict().values()]


def with_keras():
    import keras
    import tensorflow as tf

    strategy = reknit.tensorflow.strategy()
    keras.utils.set_random_seed(0)
    with strategy.scope():
        layers = [keras.layers.Dense(64), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
        model = keras.Sequential([keras.Input([8]), *layers, keras.layers.Dense(1)])
        optimizer = keras.optimizers.Adam()
        if framework == "fit":
            model.compile(optimizer, "mse")

    def on_replica(rows):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(rows, training=True) - rows[:, :1]) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    def parse(batch):
        rows = tf.ensure_shape(tf.numpy_function(rows_of, [batch], tf.float32), [None, 8])
        return rows, rows[:, :1]

    if framework == "fit":
        stopper = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: setattr(model, "stop_training", end_step())
        )
        options = {"epochs": 10**6, "callbacks": [stopper], "verbose": 0, "save_every": save_every}
        reknit.tensorflow.fit(model, records.to_tf_dataset().map(parse), state=state, **options)
    else:
        loop(model, optimizer, tf.function(lambda rows: strategy.run(on_replica, [rows])))
    return [strategy.experimental_local_results(each.value)[0].numpy() for each in model.variables]


weights = with_torch() if framework == "torch" else with_keras()
digest = hashlib.sha256(b"".join(each.tobytes() for each in (*weights, ballast))).hexdigest()
print(f"after {state['steps']} steps: weights {digest}, records {state['sequence'].hex()}")
