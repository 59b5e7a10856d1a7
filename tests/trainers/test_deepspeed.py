"""DeepSpeed on its CPU accelerator, against the same script without reknit.

It is no dependency of the tests. To run these, install it with `pip install --no-deps --target FOLDER
deepspeed hjson py-cpuinfo ninja einops msgpack`, and put that folder on `PYTHONPATH`. Call the folder
`site-packages`, or reknit takes DeepSpeed for the script's own code.
"""

import importlib.util
import json
import os
import re

import pytest

from support.processes import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed"),
]

PRELUDE = """
    import json, os, pathlib, sys, deepspeed, torch, reknit

    # Its collectives over shared memory need a compiler.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    how, config = sys.argv[1], json.loads(sys.argv[2])

    def fail(step):
        if how == "kill" and step in (2, 3) and os.environ["RANK"] == "0":
            if not (mark := pathlib.Path(f"killed-{step}")).exists():
                mark.touch(), os.kill(os.getpid(), 9)
"""
LOOP = """
    torch.manual_seed(how == "warm start")
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Dropout(0.1), torch.nn.Linear(7, 5))
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.02}]
    config |= {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "gradient_clipping": 1}
    config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 6}}
    adam = torch.optim.AdamW(groups)
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=adam, config=config)
    torch.manual_seed(engine.global_rank)
    loader = torch.utils.data.DataLoader(torch.randn(32, 5).to(model[0].weight.dtype), 2, shuffle=True)

    def train(rows):
        fail(engine.global_steps)
        engine.backward((engine(rows) - rows).square().mean())
        engine.step()

    if how == "plain":
        for rows in loader:
            train(rows)
    elif how == "warm start":
        with reknit.Run({"model": engine}, init_from="run", only=["model"]) as run:
            for _ in run.steps(1):
                for group in optimizer.param_groups:
                    group["lr"] = 0.0
                for rows in list(loader)[:2]:
                    train(rows)
    else:
        state = {"model": engine, "optimizer": optimizer} if "bf16" in config else {"model": model}
        state |= {"optimizer": adam} if "fp16" in config else {}
        with reknit.Run(state, save_every=1) as run:
            for rows in run.batches(loader, per_step=1 if how == "each batch" else 2):
                train(rows)
    if engine.global_rank == 0:
        print("weights", [each.tolist() for each in model.parameters()], flush=True)
        print("steps", engine.global_steps, engine.skipped_steps, flush=True)
    torch.distributed.barrier()
"""
TRAINER = """
    import accelerate
    from support import hf_runs, hf_scripts

    config |= dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    # Accelerate offers DeepSpeed on several ranks only with GPUs.
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
    arguments = {"deepspeed": config, "use_cpu": False, "optim": "adamw_torch"}
    trainer = hf_scripts.best_model(hf_scripts.Script(how, **arguments))
    assert trainer.is_deepspeed_enabled
    if how != "plain":
        trainer.add_callback(hf_runs.Faults(lambda event, step: fail(step)))
        reknit.transformers.attach(trainer, save_every=1)
    outcome = hf_scripts.outcome(trainer, trainer.train())
    if trainer.args.process_index == 0:
        print("weights", outcome, flush=True)
    torch.distributed.barrier()
"""
LIGHTNING = """
    import lightning as L, shutil

    class OnCPUs(L.pytorch.strategies.DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)
        setup_environment = L.pytorch.strategies.DDPStrategy.setup_environment
        setup_distributed = L.pytorch.strategies.DDPStrategy.setup_distributed

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Dropout(), torch.nn.Linear(7, 5))

        def training_step(self, rows):
            if how == "kill" and self.global_step == 3 and not os.path.exists("killed-3"):
                shutil.rmtree(how, ignore_errors=True)
            fail(self.global_step)
            return (self.net(rows) - rows).square().mean()

        def validation_step(self, rows):
            self.log("epochs", float(self.current_epoch))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.1)

    L.seed_everything(0)
    deepspeed.init_distributed("gloo")
    best = L.pytorch.callbacks.ModelCheckpoint(how, monitor="epochs")
    options = {"max_epochs": 3, "accumulate_grad_batches": 2, "logger": False, "enable_progress_bar": False}
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy=OnCPUs(), callbacks=[best], **options)
    if how != "plain":
        reknit.lightning.attach(trainer, save_every=1)
    loader = torch.utils.data.DataLoader(torch.randn(config["rows"], 5), 2)
    trainer.fit(model := Model(), loader, loader)
    if trainer.is_global_zero:
        print("weights", [each.tolist() for each in model.parameters()], flush=True)
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as read
        print("weights", [each.tolist() for each in read(best.best_model_path).values()], flush=True)
    torch.distributed.barrier()
"""
BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 19}}


def zero(stage, **options):
    return {"zero_optimization": {"stage": stage, **options}}


@pytest.fixture
def run(launch):
    def run(body, how, config, *flags, directory="run", status=0):
        path = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "tests")])
        arguments = (
            "--dir",
            directory,
            "-n",
            2,
            *flags,
            launch.script(PRELUDE + body),
            how,
            json.dumps(config),
        )
        return launch.run(*arguments, PYTHONPATH=path, DS_ACCELERATOR="cpu").finish(status)

    return run


def results(output, names="weights|steps"):
    return re.findall(rf"\] ((?:{names}) .*)", output)


@pytest.mark.parametrize(
    ("body", "config"),
    [
        pytest.param(LOOP, zero(0), id="0"),
        pytest.param(LOOP, zero(1) | BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}, id="1-bf16"),
        pytest.param(LOOP, zero(2) | FP16, id="2-fp16"),
        pytest.param(
            LOOP,
            zero(2, offload_optimizer={"device": "cpu"}) | BF16 | {"zero_force_ds_cpu_optimizer": False},
            id="2-offload",
        ),
        pytest.param(TRAINER, zero(2), id="trainer"),
        pytest.param(LIGHTNING, {"rows": 16}, id="lightning"),
    ],
)
def test_it_ends_as_without_reknit(run, body, config):
    expected, found = run(body, "plain", config, directory="plain"), run(body, "kill", config)
    assert "Done after 2 restarts" in found
    assert "could not be saved" not in found
    assert results(found) == results(expected) != []


def test_a_warm_start_reaches_the_master_weights_and_other_ranks_are_refused(run):
    config = zero(1) | BF16
    trained = results(run(LOOP, "attached", config), "weights")
    assert results(run(LOOP, "warm start", config, directory="second"), "weights") == trained != []
    assert "optimizer/master_weights" in run(LOOP, "attached", config, "-n", 1, "--max-restarts", 0, status=1)


@pytest.mark.parametrize(
    ("how", "config", "flags", "status", "message"),
    [
        ("each batch", zero(2), (), 1, "middle of an accumulation"),
        ("attached", zero(3), (), 1, "ZeRO 3"),
        ("attached", zero(0) | BF16, (), 1, "16-bit weights"),
        ("attached", zero(2), ("--min-hosts", 1), 2, "hold for one number only"),
    ],
)
def test_what_would_not_resume_is_refused(run, how, config, flags, status, message):
    assert message in run(LOOP, how, config, "--max-restarts", 0, *flags, status=status)


def test_lightning_refuses_an_epoch_that_ends_within_an_accumulation(run):
    assert "a multiple of 2" in run(LIGHTNING, "attached", {"rows": 12}, status=2)
