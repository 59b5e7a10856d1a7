"""Stock scripts lose their first host and get it back, and end with the weights of one process."""

import json
import re
import signal

import numpy as np
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PACE = """
    import json, os, sys, time, reknit

    size = int(os.environ["WORLD_SIZE"])

    def pace(step):
        \"""Leave the test the time to take a host away, and that host the time to come back.\"""
        print(f"step {step} on {size}")
        is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        time.sleep(1 if size == 2 or (size == 3 and is_first and step > 3) else 0)
"""

TORCH = """
    import torch, torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(150, 4), torch.randn(150, 1))
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    if sys.argv[1] == "fsdp":
        model = fully_shard(model)
        loader = reknit.torch.Batches(data, global_batch_size=7, shuffle=True, epochs=1, last_batch="short")
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
        loader = DataLoader(data, 9 if size == 1 else 3, sampler=DistributedSampler(data))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with reknit.Run({"model": model, "optimizer": optimizer}) as run:
        for epoch in run.epochs(12):
            for x, y in run.batches(loader):
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
                pace(run.step)
    whole = [each.full_tensor() if sys.argv[1] == "fsdp" else each for each in model.parameters()]
    print("weights", json.dumps(torch.cat([each.flatten() for each in whole]).tolist()))
    dist.destroy_process_group()
"""

KERAS = """
    import keras, numpy as np, tensorflow as tf

    strategy = reknit.tensorflow.strategy()
    random = np.random.RandomState(0)
    rows = random.normal(size=(150, 5)).astype("float32")
    with strategy.scope():
        model = keras.Sequential([keras.Input([4]), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(0.01), "mse")
    model.set_weights([random.normal(size=each.shape) / 2 for each in model.weights])

    def parse(lines):
        picked = tf.gather(rows, tf.strings.to_number(lines, tf.int32))
        return picked[:, :4], picked[:, 4:]

    data = {"x": rows[:, :4], "y": rows[:, 4:], "batch_size": 7}
    if sys.argv[1] == "records":
        records = reknit.Records("rows.txt", global_batch_size=7, shuffle=True, index_dir="index")
        data = {"x": records.to_tf_dataset(parse)}
    paced = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: pace(batch))
    reknit.tensorflow.fit(model, **data, epochs=10, callbacks=[paced], verbose=0)
    print("weights", json.dumps(np.concatenate([each.ravel() for each in model.get_weights()]).tolist()))
"""


def weights(output):
    return json.loads(re.search(r"weights (\[.*\])", output)[1])


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "arrays", "records"])
def test_the_weights_are_an_undisturbed_runs(hosts, launch, tmp_path, kind):
    script = launch.script(PACE + (TORCH if kind in ("ddp", "fsdp") else KERAS))
    (tmp_path / "rows.txt").write_text("".join(f"{number}\n" for number in range(150)))

    def start(index):
        return hosts.reknit(
            index, ["run"], ["--dir", hosts.disks[index], "--min-hosts", 2, "--max-restarts", 1, script, kind]
        )

    agents = [start(index) for index in range(3)]
    agents[0].expect("step 8 on 3")
    agents[0].signal(signal.SIGKILL)
    assert int(agents[1].expect(r"step (\d+) on 2")[1]) > 1
    agents[0] = start(0)
    outputs = [agent.finish() for agent in agents]
    assert re.search(r"step \d+ on 3", outputs[0])

    calm = launch.run("--dir", "calm", "--cold", script, kind).finish()
    np.testing.assert_allclose(weights(outputs[0]), weights(calm), atol=1e-4)
