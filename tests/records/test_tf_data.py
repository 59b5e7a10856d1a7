import importlib
import re
from contextlib import nullcontext

import numpy as np
import pytest

from reknit import Records, Run, StateError

from support.checkpoints import restore, save
from support.records import flat, numbered, parquet, take, tar, text

FORTY = numbered(40)


@pytest.fixture
def tf():
    return importlib.import_module("tensorflow")


@pytest.fixture(params=["file", "pipe"])
def source(request, write, sagemaker):
    if request.param == "file":
        return write("a.txt", text(FORTY))
    sagemaker(ContentType="text/plain").serve(text(FORTY))
    return "sagemaker://train"


def values(batches):
    return flat(batch.numpy().tolist() for batch in batches)


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_files_that_tensorflow_wrote(tf, tmp_path, compression):
    records = [np.random.default_rng(size).bytes(size) for size in (0, 1, 100, 2_000_000, 7)] + [b"0\0\0"]
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord"), compression) as writer:
        for record in records:
            writer.write(record)
    dataset = Records(tmp_path / "a.tfrecord", global_batch_size=2, epochs=1).to_tf_dataset()
    assert values(dataset) == records


def test_peeking_costs_nothing_and_each_pass_is_whole(source):
    dataset = Records(source, global_batch_size=8, epochs=1).to_tf_dataset()
    held = [iter(dataset) for _ in range(3)]
    assert [values([next(iterator)]) for iterator in held] == [FORTY[:8]] * 3
    assert values(dataset) == FORTY
    assert values(dataset.take(2)) == FORTY[:16]
    assert values(dataset.repeat(2)) == FORTY * 2


@pytest.mark.parametrize("parses", [False, True])
def test_the_position_is_what_was_consumed_not_what_was_prefetched(tf, source, directory, parses):
    def make():
        records = Records(source, global_batch_size=4, shuffle=True)
        dataset = records.to_tf_dataset(tf.strings.strip if parses else None)
        return records, dataset.map(tf.identity, num_parallel_calls=4).prefetch(tf.data.AUTOTUNE)

    records, dataset = make()
    iterator = iter(dataset)
    take(iterator, 7)
    assert records.state_dict()["offset"] == 28
    save(directory, {"data": dataset})
    expected = values(take(iterator, 6))

    _, dataset = make()
    next(iter(dataset))
    restore(directory, {"data": dataset})
    assert values(take(dataset, 6)) == expected


def test_parse_may_return_any_structure(tf, write):
    def parse(batch):
        words = tf.strings.split(batch)
        return [{"words": words, "sparse": words.to_sparse()}, [tf.strings.length(batch)] * 2]

    dataset = Records(write("a.txt", b"a b\nc\nd"), global_batch_size=2, epochs=1).to_tf_dataset(parse)
    assert dataset.element_spec == tf.data.TextLineDataset([""]).batch(2).map(parse).element_spec
    (features, lengths), (last, _) = dataset
    assert features["words"].to_list() == [[b"a", b"b"], [b"c"]]
    assert lengths.numpy().tolist() == [[3, 1], [3, 1]]
    assert last["sparse"].values.numpy().tolist() == [b"d"]


def test_a_seeded_random_op_in_parse_draws_anew_for_each_batch(tf, write):
    records = Records(write("a.txt", text(FORTY)), global_batch_size=8, epochs=1)
    dataset = records.to_tf_dataset(lambda _: tf.random.uniform([1], seed=1))
    assert len(set(values(dataset))) == 5


def test_an_iterator_that_has_ended_does_not_run_into_the_next_pass(source):
    dataset = Records(source, global_batch_size=8, epochs=1).to_tf_dataset()
    ended = iter(dataset)
    assert values(ended) == FORTY
    fresh = iter(dataset)
    assert values([next(fresh)]) == FORTY[:8]
    assert not list(ended)
    assert values(fresh) == FORTY[8:]


@pytest.mark.parametrize("name", ["keras", "tf_keras"])
@pytest.mark.parametrize("steps_per_epoch", [None, 5])
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_fit_sees_every_record_once_an_epoch(tf, source, name, steps_per_epoch):
    keras, seen, positions = importlib.import_module(name), [], []

    class Watcher(keras.Model):
        def call(self, numbers):
            return numbers

        def train_step(self, numbers):
            tf.numpy_function(lambda batch: seen.extend(batch.tolist()), [numbers], [])
            return {}

    records = Records(source, global_batch_size=8, epochs=None if steps_per_epoch else 1)
    dataset = records.to_tf_dataset(lambda batch: tf.strings.to_number(batch, tf.int32))
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: positions.append(records.state_dict()))
    next(iter(dataset))
    model = Watcher()
    model.compile(jit_compile=False)
    model.fit(dataset, epochs=3, steps_per_epoch=steps_per_epoch, callbacks=[note], shuffle=False, verbose=0)
    assert seen == list(range(40)) * 3
    assert [40 * each["epoch"] + each["offset"] for each in positions] == [40, 80, 120]


def test_a_quiet_pipe_fails_the_iterator_by_name(tf, sagemaker):
    sagemaker()
    dataset = Records("sagemaker://train", format="text", global_batch_size=8, timeout=0.2).to_tf_dataset()
    with pytest.raises(tf.errors.OpError, match="train_0 has not appeared"):
        next(iter(dataset))


@pytest.mark.slow
def test_the_program_that_deadlocked_trains_from_a_pipe(tf, tmp_path, launch, sagemaker, examples):
    with tf.io.TFRecordWriter(str(tmp_path / "waves")) as writer:
        for phase in range(320):
            wave, example = np.sin(phase + np.arange(33) / 3), tf.train.Example()
            example.features.feature["series"].float_list.value[:] = wave[:-1]
            example.features.feature["target"].float_list.value[:] = wave[-1:]
            writer.write(example.SerializeToString())
    sagemaker().serve((tmp_path / "waves").read_bytes())
    output = launch.python(examples / "tcn_pipe.py").finish()
    assert "first batch: series (32, 32, 1), targets (32, 1)" in output
    assert "trained for 100 steps" in output
    first, *_, last = map(float, re.findall(r"loss: (\S+)", output))
    assert last < first / 5


def test_a_batch_of_dicts_is_a_dict_of_tensors(tf, write):
    table = write("a.parquet", parquet({"x": [1, 2, 3], "ids": [[1], [2, 3], []], "text": ["a", "é", "c"]}))
    first, last = Records(table, global_batch_size=2, epochs=1).to_tf_dataset()
    assert (first["x"].numpy().tolist(), first["ids"].to_list()) == ([1, 2], [[1], [2, 3]])
    assert (first["text"][1].numpy().decode(), last["ids"].to_list()) == ("é", [[]])
    shard = write("a.tar", tar((f"{n}.cls", b"%d" % n) for n in range(5)))
    dataset = Records(shard, global_batch_size=2, epochs=1).to_tf_dataset(
        lambda batch: tf.strings.to_number(batch["cls"])
    )
    assert (dataset.element_spec.shape.as_list(), values(dataset)) == ([None], [0, 1, 2, 3, 4])


def test_a_strategys_default_buffer_skips_nothing(tf, write, directory):
    def batches_up_to(steps):
        records = Records(write("a.txt", text(FORTY)), global_batch_size=4)
        strategy = tf.distribute.MirroredStrategy(["CPU:0"])
        batches = iter(strategy.distribute_datasets_from_function(lambda _: records.to_tf_dataset()))
        with Run({"records": records}, directory=directory) as run:
            return values(next(batches) for _ in run.steps(steps))

    assert batches_up_to(4) + batches_up_to(8) == FORTY[:32]


def test_a_long_pipeline_without_records_is_left_alone(tf):
    importlib.import_module("reknit.records.tf_data")
    dataset = part = tf.data.Dataset.range(3)
    for _ in range(1100):
        dataset = part.concatenate(dataset)
    assert list(map(int, dataset.take(4))) == [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("pipeline", "refused"),
    [
        (lambda dataset: dataset.batch(2).map(lambda pair: pair[0]), None),
        (lambda dataset: dataset.batch(2).prefetch(2), "Prefetch"),
        (lambda dataset: dataset.shuffle(3).batch(2), "Shuffle"),
        (lambda dataset: dataset.unbatch().batch(3), "Unbatch"),
        (lambda dataset: dataset.zip(dataset.shuffle(3), dataset).map(lambda one, _: one), "Shuffle"),
    ],
)
def test_a_loop_of_ones_own_refuses_a_step_that_holds_records_back(write, directory, pipeline, refused):
    records = Records(write("a.txt", text(FORTY)), global_batch_size=4)
    batches = iter(pipeline(records.to_tf_dataset()))
    with (
        pytest.raises(StateError, match=f"The {refused} step") if refused else nullcontext(),
        Run({"records": records}, directory=directory) as run,
    ):
        assert values(next(batches) for _ in run.steps(2)) == FORTY[:4] + FORTY[8:12]
