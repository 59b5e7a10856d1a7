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
