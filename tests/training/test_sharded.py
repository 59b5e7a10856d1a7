import re

import pytest
import torch

from support.processes import SCRIPTS


def test_fsdp_saved_by_two_ranks_loads_on_one_and_three_reading_little_more_than_once(launch, bucket, proxy):
    def job(size):
        return launch.run("-n", size, "--max-restarts", 0, SCRIPTS / "fsdp_job.py", bucket).finish()

    digest, nbytes = re.search(r"saved (\w+) of (\d+) bytes", job(2)).groups()
    for size in 1, 3:
        proxy.bytes_read = 0
        assert re.findall(r"restored (\w+)", job(size)) == [digest] * size
        assert proxy.bytes_read < 1.2 * int(nbytes)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_fsdp_saved_on_a_gpu_loads_on_cpus(launch, directory):
    script, on_gpu = SCRIPTS / "fsdp_job.py", {"DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": "0"}
    digest = re.search(r"saved (\w+)", launch.run(script, directory, **on_gpu).finish())[1]
    assert f"restored {digest}" in launch.run(script, directory, **on_gpu).finish()
    assert f"restored {digest}" in launch.run("-n", 2, script, directory).finish()


@pytest.mark.slow
def test_the_fine_tuning_example_exports_a_model_that_transformers_loads(
    launch, tmp_path, directory, examples
):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    folder, tokenizer = tmp_path / "model", ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(folder)
    original = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_positions=64, n_embd=16, n_layer=1, n_head=2))
    original.save_pretrained(folder)

    example = [examples / "fsdp_finetune.py", "--model", folder, "--steps", 3]
    launch.run("--dir", directory, "-n", 2, "--cold", *example, HF_HUB_OFFLINE="1").finish()
    launch.reknit(
        "checkpoints", "export", directory, folder / "model.safetensors", "--only", "model"
    ).finish()
    tuned, report = GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert 0 < (tuned.lm_head.weight - original.lm_head.weight).abs().max() < 1e-3


FSDP_1 = """
    import os, sys, torch, reknit
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, StateDictType
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.factor = torch.nn.Parameter(torch.ones(5))

        def forward(self, x):
            return x * self.factor

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    layers = torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7), torch.nn.Linear(7, 5), Scale()
    policy = ModuleWrapPolicy([torch.nn.Linear, Scale])
    options = {"auto_wrap_policy": policy, "device_id": torch.device("cpu")}
    model = FSDP(torch.nn.Sequential(*layers), use_orig_params=sys.argv[1] == "True", **options)
    FSDP.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    torch.manual_seed(torch.distributed.get_rank())

    def train(step):
        model((rows := torch.randn(4, 5))).sub(rows).square().mean().backward()
        if step % 2:
            optimizer.step(), optimizer.zero_grad()
            with torch.no_grad():
                model(rows)

    if len(sys.argv) == 2:
        for step in range(8):
            train(step)
    else:
        with reknit.Run({"model": model, "optimizer": optimizer}, save_every=3) as run:
            for step in run.steps(8):
                if step in (3, 6) and run.is_chief and not os.path.exists(mark := f"{sys.argv[2]}/{step}"):
                    open(mark, "w").close(), os.kill(os.getpid(), 9)
                train(step)
    print(f"result {torch.distributed.get_rank()} {model(torch.randn(4, 5)).sum().item()};", flush=True)
    torch.distributed.barrier()
"""


@pytest.mark.slow
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp_1_ends_as_without_reknit_and_keeps_its_size(launch, tmp_path, directory, use_orig_params):
    def run(size, *arguments, status=0):
        return launch.run("--dir", directory, "-n", size, script, use_orig_params, *arguments).finish(status)

    script = launch.script(FSDP_1)
    expected, found = (sorted(re.findall("result (.*?);", each)) for each in (run(2), run(2, tmp_path)))
    assert len(found) == 2
    assert found == expected
    assert "does not match step 8" in run(3, tmp_path, status=1)
    flags = "--dir", directory, "--min-hosts", 1, "-n", 2
    assert "flat shards of FSDP 1" in launch.run(*flags, script, use_orig_params, tmp_path).finish(2)
