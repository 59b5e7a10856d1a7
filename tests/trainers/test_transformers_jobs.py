"""Trainer scripts under `reknit run`, with real kills."""

import json
import os
import re
import signal

import pytest
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import ByteLevelBPETokenizer

from reknit.events import types

from support import hf_scripts as scripts
from support.events import charts_in_report, events_in
from support.hf_runs import train
from support.processes import ROOT

pytestmark = pytest.mark.slow

SCRIPT = """
    import os, pathlib, signal, time
    import reknit
    from support import hf_runs, hf_scripts

    def fault(event, step):
        if (event, step) in [("step_begin", 1), ("evaluate", 2), ("step_begin", 5)]:
            if not (mark := pathlib.Path(f"{event}-{step}")).exists():
                mark.touch()
                if step == 5:
                    time.sleep(1000)
                os.kill(os.getpid(), signal.SIGKILL)
        if (event, step) == ("evaluate", 4):
            time.sleep(18)

    arguments = {"report_to": ["tensorboard"], "enable_jit_checkpoint": True}
    trainer = hf_scripts.best_model(hf_scripts.Script("out", **arguments))
    trainer.add_callback(hf_runs.Faults(fault))
    reknit.transformers.attach(trainer)
    print("outcome", hf_scripts.outcome(trainer, trainer.train()))
    trainer.save_model("final")
"""


def test_kills_and_a_hang_lose_no_step_and_a_long_evaluation_is_no_stall(launch, tmp_path):
    expected = train(scripts.best_model, tmp_path / "plain")
    flags = "--dir", "run", "--snapshots", "every-step", "--stall-timeout", 15
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "tests")])
    output = launch.run(*flags, launch.script(SCRIPT), PYTHONPATH=path).finish()
    assert "Done after 3 restarts" in output
    assert re.findall(r"Resumed from step (\d)", output) == ["1", "2", "5"]
    assert f"outcome {expected}" in output

    status = json.loads(launch.reknit("status", "run", "--json").finish())
    assert (status["step"], status["total"], status["restarts"]) == (6, 6, 3)
    last = {name: value for entry in expected.history for name, value in entry.items()}
    for name in "loss", "eval_loss", "learning_rate":
        assert float(status["metrics"][name]) == float(last[name])
    assert {"loss", "eval_loss", "learning_rate"} <= charts_in_report(launch, tmp_path / "run")
    saved = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "final")
    assert saved.lm_head.weight.tolist() == expected.weights["lm_head.weight"]
    logs = [EventAccumulator(str(each)).Reload() for each in (tmp_path / "out").rglob("*tfevents*")]
    logged = [each.Scalars("eval/loss") for each in logs if "eval/loss" in each.Tags()["scalars"]]
    assert {event.step for events in logged for event in events} == {2, 4, 6}


FINDING = """
    import os, pathlib, signal, sys
    import reknit
    from support import hf_runs, hf_scripts

    def fault(event, step):
        if (event, step) == ("step_begin", 2) and trainer.args.process_index == 0:
            if not (mark := pathlib.Path("killed")).exists():
                mark.touch(), os.kill(os.getpid(), signal.SIGKILL)

    trainer = hf_scripts.found_batch_size(hf_scripts.Script("out"))
    if sys.argv[1:]:
        trainer.add_callback(hf_runs.Faults(fault))
        reknit.transformers.attach(trainer)
    outcome = hf_scripts.outcome(trainer, trainer.train())
    if trainer.args.process_index == 0:
        print("outcome", outcome)
    trainer.accelerator.end_training()
"""


def test_a_restart_keeps_the_batch_size_that_was_found(launch):
    path, script = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "tests")]), launch.script(FINDING)
    flags = "--dir", "run", "-n", 2, "--snapshots", "every-step"
    plain, attached = (
        launch.run(*flags, script, *each, PYTHONPATH=path).finish() for each in ([], ["attach"])
    )
    assert "Resumed from step 2" in attached
    assert "Done after 1 restart" in attached
    assert re.search("outcome .*", plain)[0] in attached


def test_the_lora_example_is_killed_and_ends_with_a_lower_held_out_loss(launch, tmp_path):
    folder, tokenizer = tmp_path / "model", ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([], show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(folder)
    config = transformers.GPT2Config(vocab_size=256, n_positions=64, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)

    job = launch.run("--dir", "run", ROOT / "examples/lora_finetune.py", "--model", folder, "--steps", 150)
    [worker] = job.workers()
    job.expect("'loss'")
    os.kill(worker, signal.SIGKILL)
    output = job.finish()
    before, after = re.search(r"Held-out loss: (\S+) before, (\S+) after 150 steps", output).groups()
    assert float(after) < float(before)
    assert "Done after 1 restart" in output
    assert "A class definition" in output


def test_the_manuals_script_runs_on_two_ranks(launch):
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/transformers.md").read_text(), re.DOTALL)
    assert "reknit: Done" in launch.run("--dir", "run", "-n", 2, "--cold", launch.script(source)).finish()


def test_an_evaluator_scores_the_checkpoints_with_the_trainer(launch):
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/transformers.md").read_text(), re.DOTALL)
    source = source.replace("attach(trainer)", "attach(trainer, evaluate=trainer.evaluate, save_every=5)")
    script = launch.script(source + "print('final', trainer.evaluate()['eval_loss'])\n")
    output = launch.run("--dir", "run", "-n", 2, "--cold", "--evaluator", script).finish()
    last = events_in(script.parent / "run", types.Scored)[-1]
    assert last.step == 12
    assert last.metrics["eval_loss"] == pytest.approx(float(re.search(r"final ([\d.]+)", output)[1]))


def test_a_restart_has_the_libraries_imported_already(launch, directory):
    script = launch.script("""
        import os, sys
        print("had", "huggingface_hub" in sys.modules)
        from transformers import AutoModelForCausalLM, AutoTokenizer
        import torch, datasets
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        from transformers import Trainer
        import reknit

        with reknit.Run({}) as run:
            for step in run.steps(3):
                if step == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                    os.kill(os.getpid(), 9)
    """)
    output = launch.run("--dir", directory, script).finish()
    assert re.findall(r"Started( warm)?", output) == ["", " warm"]
    assert re.findall(r"had (\w+)", output) == ["False", "True"]
