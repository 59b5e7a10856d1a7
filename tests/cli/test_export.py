import copy
import os

import pytest
import safetensors.numpy
import safetensors.torch
import torch

from reknit.errors import ConfigError

from support.checkpoints import noise, on_ranks, save

os.environ["HF_HUB_OFFLINE"] = "1"
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SIZES = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = transformers.LlamaConfig(**SIZES, intermediate_size=12, attention_bias=True)
TIED = transformers.LlamaConfig(**SIZES, intermediate_size=12, tie_word_embeddings=True)
MIXTRAL = transformers.MixtralConfig(
    **SIZES, intermediate_size=12, num_key_value_heads=2, num_local_experts=2
)
GPT2 = transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)
ADAPTERS = {
    "lora": (TIED, {"target_modules": ["q_proj", "up_proj"]}),
    "dora": (LLAMA, {"target_modules": ["q_proj", "up_proj"], "use_dora": True, "use_rslora": True}),
    "patterns": (LLAMA, {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"q_proj": 1}, "bias": "all"}),
    "head": (LLAMA, {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
    "bias": (LLAMA, {"target_modules": ["v_proj"], "lora_bias": True}),
    "conv1d": (GPT2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def new_model(config):
    return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).eval()


def adapted(base, config):
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 10
    return model


def logits(model):
    return model(torch.arange(8)[None]).logits


def opened(folder, config):
    config.save_pretrained(folder)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("config", [TIED, MIXTRAL], ids=["tied", "experts"])
def test_compiled_and_averaged_models_open(command, directory, tmp_path, config):
    models = {"compiled": new_model(config), "ema": new_model(config)}
    ema = torch.optim.swa_utils.AveragedModel(models["ema"])
    save(directory, {"compiled": torch.compile(models["compiled"], backend="eager"), "ema": ema})
    for name, model in models.items():
        command("export", directory, tmp_path / name / "model.safetensors", "--only", name)
        assert torch.equal(logits(opened(tmp_path / name, config)), logits(model))
    command("export", directory, raw := tmp_path / "raw.safetensors", "--only", "ema", "--raw")
    assert safetensors.torch.load_file(raw).keys() == ema.state_dict().keys()


@pytest.mark.parametrize("case", ADAPTERS)
def test_a_peft_model_opens_as_an_adapter_and_merged(command, directory, tmp_path, case):
    config, options = ADAPTERS[case]
    model = adapted(base := new_model(config), peft.LoraConfig(r=2, lora_alpha=6, **options))
    assert not torch.allclose(logits(model), logits(base), atol=1e-3)
    save(directory, {"model": model})
    model.peft_config["default"].save_pretrained(tmp_path)
    options = "--only", "model", "--adapter-config", tmp_path / "adapter_config.json"
    command("export", directory, tmp_path / "alone/adapter_model.safetensors", *options)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path / "alone")), logits(model))
    command("export", directory, tmp_path / "merged/model.safetensors", *options)
    # (W + BA)x rounds otherwise than Wx + B(Ax), so a merged model is equal only to float32's precision.
    merged = logits(opened(tmp_path / "merged", config))
    torch.testing.assert_close(merged, logits(model), rtol=0, atol=1e-6)


def test_one_adapter_of_several_with_the_config_that_the_checkpoint_records(command, directory, tmp_path):
    model = adapted(base := new_model(TIED), peft.LoraConfig(r=2))
    model.add_adapter("other", peft.LoraConfig(r=4, init_lora_weights=False))
    save(directory, {"model": model})
    model.peft_config["default"].save_pretrained(wrong := tmp_path / "wrong")
    merged = "export", directory, tmp_path / "merged/model.safetensors", "--only", "model"
    for options, problem in [
        ((), "Give one of default, other as --adapter"),
        (("--adapter", "other", "--adapter-config", wrong), "the rank 2, and the checkpoint 4"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            command(*merged, *options)
    command(*merged, "--adapter", "default")
    torch.testing.assert_close(logits(opened(tmp_path / "merged", TIED)), logits(model))
    command("export", directory, tmp_path / "adapter_model.safetensors", *merged[3:], "--adapter", "default")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model))


def test_other_methods_go_out_alone_or_are_refused(command, directory, tmp_path):
    ia3 = adapted(base := new_model(LLAMA), peft.IA3Config())
    prompt = adapted(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    loha = adapted(base, peft.LoHaConfig(target_modules=["q_proj"]))
    save(directory, {"ia3": ia3, "prompt": prompt, "loha": loha})
    file = tmp_path / "adapter_model.safetensors"
    command("export", directory, file, "--only", "ia3")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(ia3))
    for name, problem in ("ia3", "Cannot merge"), ("prompt", "has prompt_encoder"), ("loha", "has hada_"):
        with pytest.raises(ConfigError, match=problem):
            command("export", directory, tmp_path / "model.safetensors", "--only", name)


def test_an_averaged_adapter_of_fused_experts_goes_out_whole(command, directory, tmp_path):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets)
    model = adapted(base := new_model(MIXTRAL), config)
    save(directory, {"ema": torch.optim.swa_utils.AveragedModel(model)})
    config.save_pretrained(tmp_path)
    command("export", directory, file := tmp_path / "adapter_model.safetensors", "--only", "ema")
    assert safetensors.torch.load_file(file).keys() >= peft.get_peft_model_state_dict(model).keys()
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model))


def test_a_merge_in_bfloat16_is_rounded_once(command, directory, tmp_path):
    model = adapted(new_model(LLAMA).bfloat16(), config := peft.LoraConfig(r=2))
    save(directory, {"model": model})
    config.save_pretrained(tmp_path)
    command("export", directory, file := tmp_path / "model.safetensors", "--only", "model")
    wanted = model.float().merge_and_unload().bfloat16().state_dict()
    torch.testing.assert_close(safetensors.torch.load_file(file), wanted, rtol=0, atol=0)


def test_names_are_changed_and_a_runs_own_items_stay_behind(command, directory, tmp_path):
    model = {"net.a": noise(1), "net.b": noise(2), "head": noise(3)}
    on_ranks(2, lambda rank: save(directory, {"model": model, ".run/gradient": noise(rank)}))

    def names(options):
        command("export", directory, file := tmp_path / "out.safetensors", *options.split())
        return set(safetensors.numpy.load_file(file))

    assert names("") == {"model/net.a", "model/net.b", "model/head"}
    assert names("--only model --rename net= --skip head") == {"a", "b"}
    assert names("--only model --rename =m --rename net.b=c") == {"m.net.a", "c", "m.head"}
    for rule, problem in ("net.a=head", "makes both"), ("ne=x", "matches nothing"), ("net", "OLD=NEW"):
        with pytest.raises(ConfigError, match=problem):
            names(f"--only model --rename {rule}")
