"""What users do to a Trainer's run between two commands."""

import functools
import logging
import shutil
import time

import pytest
import torch
import transformers
from accelerate import DistributedType
from safetensors.torch import load_file
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer
from transformers.training_args import ParallelMode
from typer.testing import CliRunner

import reknit
from reknit.cli import app
from reknit.storage import LocalStore
from reknit.transformers import attaching, training
from reknit.worker.trainers import run as trainer_run

from support import hf_scripts as scripts
from support.hf_runs import Faults, at, new_process, small_heap, train, train_on  # noqa: F401
from support.hf_scripts import Script, gpt, outcome, rows

slow = pytest.mark.slow
SAVING = {"save_strategy": "steps", "save_steps": 1}


def cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def committed(folder):
    return reknit.Checkpoints(folder / "run").committed()


def steps_of(run):
    """Call `run(fault)`, and return its result and the steps that it has begun."""
    begun = []
    return run(lambda event, step: begun.append(step) if event == "step_begin" else None), begun


@pytest.mark.parametrize(
    ("make", "step", "asked"),
    [
        (scripts.plain, 4, None),
        pytest.param(scripts.plain, 3, True, marks=slow),
        pytest.param(scripts.lora_with_the_best_model, 4, "out/checkpoint-9", marks=slow),
        pytest.param(scripts.batches, 1, None, marks=slow),
        pytest.param(scripts.own_stream, 1, None, marks=slow),
    ],
)
def test_it_goes_on_from_the_trainers_newest_whole_checkpoint(tmp_path, make, step, asked):
    saving = {} if make is scripts.lora_with_the_best_model else SAVING
    # The oldest release begins a step twice if a stream ends in its middle.
    expected, all_begun = steps_of(functools.partial(train, make, tmp_path / "plain", arguments=saving))
    assert not train(make, tmp_path, at("step_begin", step), arguments=saving)
    (tmp_path / "out/checkpoint-9").mkdir()
    (tmp_path / "out/checkpoint-9/trainer_state.json").write_text('{"glob')

    resume_from = str(tmp_path / asked) if isinstance(asked, str) else asked
    again = functools.partial(train, make, tmp_path, options={}, resume_from=resume_from, arguments=saving)
    assert not again(at("step_begin", step, "preempt"))
    assert committed(tmp_path) == [step + 1]
    found, begun = steps_of(again)
    assert begun == [each for each in all_begun if each > step]
    assert (found.weights, found.best) == (expected.weights, expected.best)


def test_the_trainers_first_folder_is_written_only_once_the_run_has_a_commit(tmp_path, monkeypatch):
    def put_late(store, key, data):
        time.sleep(0.5 * key.startswith("manifests/"))
        put(store, key, data)

    def save_folder(self, model, trial):
        found.append(committed(tmp_path))

    found, put = [], LocalStore.put
    monkeypatch.setattr(LocalStore, "put", put_late)
    monkeypatch.setattr(transformers.Trainer, "_save_checkpoint", save_folder)
    train(scripts.plain, tmp_path, options={}, arguments=SAVING | {"max_steps": 1})
    assert found == [[1]]


def test_the_script_may_decline_or_demand_the_trainers_checkpoint(tmp_path):
    run = functools.partial(train, scripts.plain, tmp_path, arguments=SAVING | {"max_steps": 2})
    with pytest.raises(reknit.CheckpointError, match="has no whole checkpoint"):
        run(options={}, resume_from=True)
    run()
    assert steps_of(functools.partial(run, options={}, resume_from=False))[1] == [0, 1]


@pytest.mark.parametrize("first", [None, {}], ids=["without reknit", "in another run"])
def test_the_folders_of_a_finished_training_are_not_taken_unasked(tmp_path, first):
    # The last step's folder is deleted at the end, unless it has the best model.
    arguments = {"max_steps": 3, "learning_rate": 0.01, "greater_is_better": first is not None}
    run = functools.partial(
        train, scripts.best_model, tmp_path, arguments=arguments | SAVING | {"eval_steps": 1}
    )
    assert run(options=first).best[1] == ("checkpoint-3" if first is None else "checkpoint-1")
    assert steps_of(functools.partial(run, options={"directory": tmp_path / "new"}))[1] == [0, 1, 2]


def test_a_resumed_script_may_have_gained_a_callback(tmp_path):
    def make(script):
        (trainer := scripts.best_model(script)).add_callback(transformers.EarlyStoppingCallback(9))
        return trainer

    assert not train(scripts.best_model, tmp_path, at("step_begin", 2, "preempt"), options={})
    assert train(make, tmp_path, options={}).steps[0] == 6


def test_callbacks_that_may_take_long_run_in_a_phase(tmp_path, monkeypatch):
    class Slow(transformers.TrainerCallback):
        def on_save(self, *arguments, **others):
            seen.append(bool(sessions[0]._parts.timer.phases))

        on_epoch_begin = on_epoch_end = on_save

    def make(script):
        args = script.args(**SAVING, max_steps=1)
        return transformers.Trainer(gpt(), args, train_dataset=rows(), callbacks=[Slow()])

    seen, sessions, running = [], [], trainer_run.running
    monkeypatch.setattr(
        trainer_run, "running", lambda each, **named: sessions.append(each) or running(each, **named)
    )
    train(make, tmp_path, options={})
    assert seen == [True] * 3


@pytest.mark.parametrize("name", ["optimizer", "lr_scheduler"])
def test_a_callback_that_replaces_the_optimizer_or_the_scheduler_is_refused(tmp_path, name):
    def make(script):
        class Replacing(transformers.TrainerCallback):
            def on_step_end(self, *arguments, **others):
                setattr(trainer, name, None)
                trainer.create_optimizer_and_scheduler(6)

        trainer = transformers.Trainer(gpt(), script.args(), train_dataset=rows(), callbacks=[Replacing()])
        return trainer

    with pytest.raises(reknit.ConfigError, match="replaced an optimizer or a scheduler"):
        train(make, tmp_path, options={})


def test_a_release_that_orders_its_counts_otherwise_is_an_error(tmp_path, monkeypatch):
    def misread(self, original, *arguments):
        values = original(*arguments)
        self._plan = values[5], values[1]
        return values

    monkeypatch.setattr(training.Training, "_set_initial_values", misread)
    with pytest.raises(reknit.ConfigError, match=r"`Trainer.set_initial_training_values`"):
        train(scripts.plain, tmp_path, options={})


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_the_best_model_outlives_its_folder(tmp_path, ranks):
    run = (
        functools.partial(train_on, ranks) if ranks > 1 else lambda *given, **named: [train(*given, **named)]
    )
    make, worst = scripts.best_model, {"metric_for_best_model": "loss", "greater_is_better": True}
    worst |= {"learning_rate": 0.01, "max_steps": 6}
    expected = run(make, tmp_path / "plain", arguments=worst)
    assert expected[0].best[1] == "checkpoint-2"
    options = {"keep": reknit.Keep(1, best="eval_loss")}  # That is not the trainer's best.
    assert not any(run(make, tmp_path, at("step_begin", 4, "preempt"), options=options, arguments=worst))
    shutil.rmtree(tmp_path / "out")
    assert run(make, tmp_path, options=options, arguments=worst) == expected
    saved = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "out/checkpoint-2")
    assert saved.lm_head.weight.tolist() == expected[0].weights["lm_head.weight"]


@slow
def test_a_run_in_a_bucket_goes_on_on_another_machine(tmp_path, bucket):
    make, options = scripts.lora_with_the_best_model, {"directory": bucket}
    assert not train(make, tmp_path / "first", at("evaluate", 4, "preempt"), options=options)
    shutil.rmtree(tmp_path / "first")
    found, begun = steps_of(functools.partial(train, make, tmp_path / "first", options=options))
    assert begun == [4, 5]
    assert found == train(make, tmp_path / "plain")


def test_a_later_command_trains_longer_and_a_rollback_goes_back(tmp_path):
    def run(folder, steps, fault=None, **named):
        arguments = {"max_steps": steps, "lr_scheduler_type": "constant"}
        return train(scripts.plain, folder, fault, arguments=arguments, **named)

    expected, options = run(tmp_path / "plain", 7), {"save_every": 2, "keep": None}
    run(tmp_path, 4, options=options)
    assert steps_of(functools.partial(run, tmp_path, 7, options=options)) == (expected, [4, 5, 6])
    cli("checkpoints", "rollback", tmp_path / "run", "--step", 2)
    assert steps_of(functools.partial(run, tmp_path, 7, options=options)) == (expected, [2, 3, 4, 5, 6])


@slow
def test_a_run_that_a_callback_has_stopped_goes_on_only_after_a_rollback(tmp_path):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            control.should_training_stop |= state.global_step == 2

    def make(script):
        return transformers.Trainer(gpt(), script.args(), train_dataset=rows(), callbacks=[Stop()])

    run = functools.partial(train, make, tmp_path, options={})
    assert [steps_of(run)[1], steps_of(run)[1]] == [[0, 1], []]
    cli("checkpoints", "rollback", tmp_path / "run")
    assert steps_of(run) == (train(scripts.plain, tmp_path / "plain"), [2, 3, 4, 5])


@slow
def test_keep_has_the_checkpoint_with_the_best_logged_metric(tmp_path):
    options = {"keep": reknit.Keep(1, best="loss", mode="max")}
    found = train(scripts.plain, tmp_path, options=options, arguments={"logging_steps": 1})
    worst = max(found.history[:-1], key=lambda entry: float(entry["loss"]))
    assert committed(tmp_path) == [int(worst["step"]), 6]


@slow
def test_the_best_lora_model_of_two_ranks_is_exported_merged(tmp_path):
    [found, _] = train_on(2, scripts.lora_with_the_best_model, tmp_path, options={})
    file = tmp_path / "model.safetensors"
    cli("checkpoints", "export", tmp_path / "run", file, "--only", "model", "--step", "best")
    layer = "transformer.h.0.attn.c_attn"
    base, down, up = (
        torch.tensor(found.weights[f"base_model.model.{layer}.{name}.weight"])
        for name in ("base_layer", "lora_A.default", "lora_B.default")
    )
    torch.testing.assert_close(load_file(file)[f"{layer}.weight"], base + 4 * (up @ down).T)


def test_a_frozen_base_is_written_once(tmp_path):
    def make(script):
        config = transformers.GPT2Config(vocab_size=2000, n_embd=128, n_layer=1, n_head=1, n_positions=8)
        lora = scripts.peft.LoraConfig(r=1, target_modules=["c_attn"], fan_in_fan_out=True)
        model = scripts.peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)
        sizes.append(sum(each.nbytes for each in model.parameters()))
        return transformers.Trainer(model, script.args(max_steps=4), train_dataset=rows())

    sizes, options = [], {"save_every": 1, "keep": None}
    assert not train(make, tmp_path, at("step_begin", 1, "preempt"), options=options)
    assert train(make, tmp_path, options=options)
    assert len(committed(tmp_path)) > 2
    assert sizes[0] < sum(each.stat().st_size for each in (tmp_path / "run").rglob("*")) < 1.5 * sizes[0]


@slow
def test_two_trainings_in_one_script_resume_each_from_its_own_state(tmp_path):
    def script(folder, attach, fault=None):
        new_process()
        first = Script(folder / "out", max_steps=3, **SAVING)
        model, results = gpt(), []
        for number, data in enumerate([rows(), rows(9)]):
            trainer = transformers.Trainer(model, first.args(), train_dataset=data)
            if fault and number:
                trainer.add_callback(Faults(fault))
            if attach:
                reknit.transformers.attach(trainer, directory=folder / "run")
            results.append(outcome(trainer, trainer.train()))
        return results

    with pytest.raises(SystemExit):
        script(tmp_path, True, at("step_begin", 0, "preempt"))
    assert steps_of(functools.partial(script, tmp_path, True)) == (script(tmp_path / "plain", False), [1, 2])


def recording(folder, data):
    class Recording(transformers.Trainer):
        def compute_loss(self, model, inputs, **others):
            with open(folder / "seen", "a") as file:
                file.writelines(
                    f"{int(self.state.epoch)} {int(each)}\n" for each in inputs["input_ids"][:, 0]
                )
            return super().compute_loss(model, inputs, **others)

    def make(script):
        model = gpt()
        for each in model.modules():
            if isinstance(each, torch.nn.Dropout):
                each.p = 0
        return Recording(model, script.args(), train_dataset=data())

    return make


@pytest.mark.parametrize(
    ("data", "sizes", "steps"),
    [
        # 4 samples, then 5 x 2 more, and 10 alone.
        (rows, [(2, 2, 0), (2, 5, 1), (1, 2, None)], -1),
        pytest.param(rows, [(1, 2, 2), (3, 2, 4), (2, 3, None)], -1, marks=slow),
        pytest.param(rows, [(2, 4, 3), (1, 4, None)], 8, marks=slow),
        pytest.param(scripts.stream, [(1, 4, 0), (2, 5, None)], 6, marks=slow),
    ],
)
def test_each_sample_is_trained_once_an_epoch_through_changes_of_size(tmp_path, data, sizes, steps):
    make = recording(tmp_path, functools.partial(data, 24))
    for ranks, batch, last in sizes:
        arguments = {
            "per_device_train_batch_size": batch,
            "gradient_accumulation_steps": 1,
            "logging_steps": 1,
        }
        fault = None if last is None else at("step_begin", last, "preempt")
        [found, *_] = train_on(
            ranks, make, tmp_path, fault, options={}, arguments=arguments | {"max_steps": steps}
        )
    seen = [tuple(map(int, line.split())) for line in (tmp_path / "seen").read_text().splitlines()]
    if data is rows:
        assert sorted(seen) == [(epoch, sample) for epoch in range(2) for sample in range(24)]
        rates = [float(entry["learning_rate"]) for entry in found.history[:-1]]
        assert rates[-1] == pytest.approx(rates[-2] / 2), "The schedule must end with the last step."
    else:
        assert sorted(sample for _, sample in seen[:24]) == list(range(24))
    assert steps in (-1, found.steps[0])


def test_the_loss_that_spans_a_change_of_size_counts_all_ranks(tmp_path):
    make, arguments = recording(tmp_path, lambda: rows(24)), {"max_steps": 2, "learning_rate": 0}
    [expected, _] = train_on(2, make, tmp_path / "plain", arguments=arguments)
    train_on(2, make, tmp_path, at("step_begin", 0, "preempt"), options={}, arguments=arguments)
    found = train(make, tmp_path, options={}, arguments=arguments | {"gradient_accumulation_steps": 4})
    assert float(found.history[0]["loss"]) == pytest.approx(float(expected.history[0]["loss"]), rel=1e-6)
    assert found.history[-1]["total_flos"] == expected.history[-1]["total_flos"]


def lacking_hosts(attachment):
    (run := trainer_run.TrainerRun(attachment)).full_world_size = 3
    run.world_sizes = 1, 2, 3
    return run


class MeanOfRows(transformers.Trainer):
    """As many subclasses do, it ignores the count of items. As TRL's do, it gathers a value for each row."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        losses = model(inputs["input_ids"]).logits.square().mean((1, 2))
        self.accelerator.gather(losses.detach())
        return losses.mean()


@slow
@pytest.mark.parametrize("loss", ["by tokens", "by batch", "own", "by tokens of a rank"])
def test_a_job_that_lacks_hosts_trains_on_the_same_batches(tmp_path, monkeypatch, loss):
    def make(script):
        model = gpt().double().eval()
        model.train = lambda mode=True: model  # No dropout.
        data = rows(32) + rows(7)
        for number, each in enumerate(data if loss != "by tokens of a rank" else ()):
            each["labels"] = each["labels"][: 3 + number % 3] + [-100] * (3 - number % 3)
        trainer = (MeanOfRows if loss == "own" else transformers.Trainer)(
            model, script.args(), train_dataset=data
        )
        trainer.model_accepts_loss_kwargs = loss != "by batch"
        return trainer

    # An epoch has two steps of 9 batches and one of 3, whose last batches are filled.
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "optim": "sgd"}
    arguments |= {"num_train_epochs": 3, "average_tokens_across_devices": loss != "by tokens of a rank"}
    [expected, *_] = train_on(3, make, tmp_path / "plain", arguments=arguments)
    monkeypatch.setattr(attaching, "TrainerRun", lacking_hosts)
    for ranks, step in (3, 0), (2, 3), (2, 4), (1, 6):
        train_on(ranks, make, tmp_path, at("step_begin", step, "preempt"), options={}, arguments=arguments)
    [found, _] = train_on(2, make, tmp_path, options={}, arguments=arguments)
    assert found.steps[:2] == expected.steps[:2]
    for name, each in expected.weights.items():
        torch.testing.assert_close(torch.tensor(found.weights[name]), torch.tensor(each), atol=1e-6, rtol=0)
    losses = [[float(each["loss"]) for each in one.history if "loss" in each] for one in (found, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    with pytest.raises(reknit.ConfigError, match="cannot share out this loader"):
        train(make, tmp_path, options={}, arguments={"accelerator_config": {"use_seedable_sampler": False}})


@slow
def test_a_stream_keeps_its_batches_on_fewer_ranks_or_is_refused_at_once(tmp_path, monkeypatch):
    def make(script):
        model = gpt().double().eval()
        model.train = lambda mode=True: model  # No dropout.
        return transformers.Trainer(model, script.args(), train_dataset=scripts.stream(24))

    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "optim": "sgd"}
    arguments |= {"max_steps": 5}
    [expected, *_] = train_on(3, make, tmp_path / "plain", arguments=arguments)
    monkeypatch.setattr(attaching, "TrainerRun", lacking_hosts)
    with pytest.raises(reknit.ConfigError, match=r"2 ranks cannot share .* a multiple of 2"):
        train(make, tmp_path, options={}, arguments=arguments | {"gradient_accumulation_steps": 1})
    train_on(2, make, tmp_path, at("step_begin", 1, "preempt"), options={}, arguments=arguments)
    found = train(make, tmp_path, options={}, arguments=arguments)
    for name, each in expected.weights.items():
        torch.testing.assert_close(torch.tensor(found.weights[name]), torch.tensor(each), atol=1e-6, rtol=0)


class OwnLoop(transformers.Trainer):
    def _inner_training_loop(self, **arguments):
        self.callback_handler.on_train_begin(self.args, self.state, self.control)


class SelfResuming(transformers.Trainer):
    def _init_training_state(self, *arguments, **named):
        found = super()._init_training_state(*arguments, **named)
        self.state.global_step = 2
        return found


def distributed_as(kind):
    return lambda trainer, patch: patch.setattr(trainer.accelerator.state, "distributed_type", kind)


def having(owner, **settings):
    def change(trainer, patch):
        for name, value in settings.items():
            patch.setattr(functools.reduce(getattr, owner.split(), trainer), name, value, raising=False)

    return change


def with_sagemakers_model_parallelism(trainer, patch):
    patch.setattr(type(trainer.args), "parallel_mode", ParallelMode.SAGEMAKER_MODEL_PARALLEL)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (distributed_as(DistributedType.MEGATRON_LM), "support Megatron-LM"),
        (having("", get_sp_size=lambda: 2), "support sequence parallelism"),
        (distributed_as(DistributedType.XLA), "support XLA"),
        (with_sagemakers_model_parallelism, "SageMaker's model parallelism"),
        (having("args", use_vllm=True), "`use_vllm`"),
        (having("", optimizer=LayerWiseDummyOptimizer()), "layer-wise optimizers"),
        (having("", __class__=SelfResuming), "SelfResuming.train has resumed by itself"),
        (
            lambda trainer, patch: patch.setattr(trainer, "__class__", OwnLoop),
            "OwnLoop, which has a training",
        ),
        (lambda trainer, patch: patch.delattr(transformers.Trainer, "_run_epoch"), "`Trainer._run_epoch`"),
        (
            lambda trainer, patch: patch.setattr(transformers.Trainer, "_load_scaler", lambda self, a, b: 0),
            r"`Trainer._load_scaler`, which transformers \S+ lacks or has changed",
        ),
        (lambda trainer, patch: reknit.transformers.attach(trainer), "attached to this trainer already"),
        (
            lambda trainer, patch: reknit.transformers.attach(trainer, save_evry=1),
            "Did you mean `save_every`",
        ),
        (lambda trainer, patch: reknit.transformers.attach(trainer.model), "not a GPT2LMHeadModel"),
    ],
)
def test_what_would_not_resume_is_refused_by_name(tmp_path, monkeypatch, change, message):
    def make(script):
        change(trainer := scripts.plain(script), monkeypatch)
        return trainer

    with pytest.raises(reknit.ConfigError, match=message):
        train(make, tmp_path, options={})
    assert not (tmp_path / "run").exists()


def test_a_trial_of_a_hyperparameter_search_is_refused(tmp_path):
    new_process()
    reknit.transformers.attach(trainer := scripts.plain(Script(tmp_path)), directory=tmp_path / "run")
    with pytest.raises(reknit.ConfigError, match="`hyperparameter_search`"):
        trainer.train(trial={"learning_rate": 0.1})


def test_a_stream_that_hides_its_batches_is_refused(tmp_path):
    class Hiding(torch.utils.data.IterableDataset):
        def __init__(self):
            self.batches = reknit.torch.Batches(rows(), global_batch_size=1)

        def __iter__(self):
            return iter(self.batches)

    def make(script):
        return transformers.Trainer(gpt(), script.args(max_steps=2), train_dataset=Hiding())

    with pytest.raises(reknit.ConfigError, match="The Hiding hides a Records or a Batches"):
        train(make, tmp_path, options={})


@slow
def test_an_order_that_depends_on_the_ranks_is_refused_in_mid_epoch_and_goes_on_at_its_own_size(tmp_path):
    arguments = {"accelerator_config": {"dispatch_batches": False}, "max_steps": 3}
    arguments |= {"gradient_accumulation_steps": 1}
    make = recording(tmp_path, functools.partial(scripts.stream, 24))
    train_on(2, make, tmp_path, at("step_begin", 0, "preempt"), options={}, arguments=arguments)
    with pytest.raises(reknit.StateError, match="a stream in 2 shards, whose rest a stream cannot take over"):
        train(make, tmp_path, options={}, arguments=arguments)
    assert train_on(2, make, tmp_path, options={}, arguments=arguments)[0].steps[0] == 3


@slow
def test_a_stream_of_several_workers_is_refused_in_the_middle_of_a_batch_of_all_ranks(tmp_path):
    arguments = {"dataloader_num_workers": 2, "gradient_accumulation_steps": 1, "max_steps": 3}
    make = recording(tmp_path, functools.partial(scripts.stream, 24))
    train(make, tmp_path, at("step_begin", 0, "preempt"), options={}, arguments=arguments)
    with pytest.raises(reknit.StateError, match="3 samples into a stream that several workers read"):
        train_on(2, make, tmp_path, options={}, arguments=arguments)


@slow
def test_a_callbacks_state_that_cannot_be_saved_is_named(tmp_path, caplog):
    class Cycling(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            self.rates = iter([0.1, 0.2])

    def make(script):
        return transformers.Trainer(gpt(), script.args(), train_dataset=rows(), callbacks=[Cycling()])

    train(make, tmp_path, at("step_begin", 4, "preempt"), options={})
    logging.getLogger("reknit").addHandler(caplog.handler)
    try:
        train(make, tmp_path, options={})
    finally:
        logging.getLogger("reknit").removeHandler(caplog.handler)
    assert "`Cycling.rates`, which could not be saved" in caplog.text
