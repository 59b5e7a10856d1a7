"""An interrupted Trainer ends as the same script does without reknit."""

import os

import pytest
import torch

from reknit import ConfigError

from support import hf_scripts as scripts
from support.hf_runs import at, kill_often, preempt_always, small_heap, train, train_on, until_done  # noqa: F401

slow = pytest.mark.slow


def table(*cases):
    return pytest.mark.parametrize(
        ("make", "faults"),
        [
            pytest.param(
                make, faults, id=f"{make.__name__}-{faults.__name__}", marks=() if faults is usual else slow
            )
            for make, usual in cases
            for faults in (preempt_always, kill_often)
        ],
    )


def options_for(faults):
    return {"save_every": 1} if faults is kill_often else {}


@table(
    (scripts.plain, None),
    (scripts.lora_with_the_best_model, kill_often),
    (scripts.best_model, None),
    (scripts.plateau_and_early_stopping, preempt_always),
    (scripts.stateful_callback_and_subclass, preempt_always),
    (scripts.closures, preempt_always),
    (scripts.loss_scaling, kill_often),
    (scripts.streaming_with_masks, preempt_always),
    (scripts.own_stream, None),
    (scripts.batches, preempt_always),
    (scripts.masks_in_groups_by_length, kill_often),
    (scripts.masks_with_a_seed, None),
    (scripts.masks_with_a_seed_in_workers, None),
    (scripts.streaming_with_a_collators_generator, None),
    (scripts.workers_with_a_collators_generator, None),
    (scripts.persistent_workers, None),
    (scripts.callback_with_persistent_workers, None),
    (scripts.stream_in_persistent_workers, preempt_always),
    (scripts.evaluation_with_its_own_generator, preempt_always),
    (scripts.model_init, None),
    (scripts.pruning, None),
    (scripts.found_batch_size, None),
    (scripts.adalora_with_fewer_masks, None),
    (scripts.seq2seq, kill_often),
    (scripts.sft, kill_often),
    (scripts.dpo, None),
    (scripts.grpo, None),
)
def test_interruptions_change_nothing(tmp_path, make, faults):
    expected = train(make, tmp_path / "plain")
    found, processes = until_done(lambda: train(make, tmp_path, faults(), options=options_for(faults)))
    assert processes > 1
    assert vars(found) == vars(expected)
    assert sorted(os.listdir(tmp_path / "out")) == sorted(os.listdir(tmp_path / "plain/out"))
    assert train(make, tmp_path, options={}) == expected, "The finished command must change nothing."


@table(
    (scripts.found_batch_size, None),
    (scripts.best_model, kill_often),
    (scripts.streaming_with_masks, None),
    (scripts.fsdp, None),
    (scripts.fsdp_1, None),
    (scripts.fsdp_1_with_flat_parameters, None),
    (scripts.tensor_parallel, None),
    (scripts.tensor_parallel_stream, None),
)
def test_interruptions_change_nothing_on_two_ranks(tmp_path, make, faults):
    expected = train_on(2, make, tmp_path / "plain")
    found, processes = until_done(lambda: train_on(2, make, tmp_path, faults(), options=options_for(faults)))
    assert processes > 1
    assert list(map(vars, found)) == list(map(vars, expected))


@slow
def test_one_rank_goes_on_with_the_batches_that_two_had_shared(tmp_path):
    script, options = scripts.tensor_parallel, {"arguments": {"optim": "sgd", "learning_rate": 0.5}}
    expected = train_on(2, script, tmp_path / "plain", **options)[0]
    assert not any(train_on(2, script, tmp_path, at("step_begin", 0, "preempt"), options={}, **options))
    [found] = train_on(1, script, tmp_path, options={}, **options)
    assert found.steps == pytest.approx(expected.steps)
    for name, each in expected.weights.items():
        torch.testing.assert_close(torch.tensor(found.weights[name]), torch.tensor(each))


@slow
def test_memory_that_runs_out_later_is_an_error_whose_remedy_works(tmp_path):
    options = {"options": {"save_every": 1}}
    with pytest.raises(ConfigError, match="after step 1, with batches of 3"):
        train(scripts.found_batch_size, tmp_path, arguments={"eval_delay": 1}, **options)
    arguments = {"eval_delay": 1, "per_device_train_batch_size": 2}
    assert train(scripts.found_batch_size, tmp_path, arguments=arguments, **options).steps[:2] == (7, 2.0)
