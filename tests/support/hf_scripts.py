"""Trainer scripts as users write them. Each takes a `Script`, and returns its trainer."""

import collections
import contextlib
import copy
import random
import types

import datasets
import peft
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils import prune

from reknit.torch import Batches

WORDS, LENGTH = 32, 6
SAMPLES = 14
"""With batches of 3 that is a short last batch, and with two batches a step, a short last step."""


class Script:
    def __init__(self, output_dir, **arguments):
        self.output_dir, self.arguments = output_dir, arguments
        transformers.set_seed(0)

    def args(self, kind=transformers.TrainingArguments, **own):
        usual = {
            "num_train_epochs": 2,
            "per_device_train_batch_size": 3,
            "gradient_accumulation_steps": 2,
            "learning_rate": 1e-2,
            "warmup_steps": 2,
            "logging_steps": 2,
            "save_strategy": "no",
            "use_cpu": True,
            "report_to": [],
            "disable_tqdm": True,
        }
        return kind(str(self.output_dir), **usual | own | self.arguments)


def gpt():
    sizes = {"n_positions": 2 * LENGTH, "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(vocab_size=WORDS, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config)


def rows(count=SAMPLES):
    """The first word of each is its number."""
    ids = torch.randint(4, WORDS, (count, LENGTH), generator=torch.Generator().manual_seed(count))
    ids[:, 0] = torch.arange(count)
    return [{"input_ids": each, "labels": each} for each in ids.tolist()]


def tokenizer():
    names = ["[PAD]", "[EOS]", "[MASK]", "[UNK]", *(f"w{number}" for number in range(4, WORDS))]
    words = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[PAD]", "eos_token": "[EOS]", "mask_token": "[MASK]", "unk_token": "[UNK]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def stream(count=SAMPLES):
    return datasets.Dataset.from_list(rows(count)).to_iterable_dataset(2).shuffle(seed=1, buffer_size=5)


def masking(**options):
    return transformers.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.7, **options)


def plain(script):
    return transformers.Trainer(gpt(), script.args(), train_dataset=rows())


BEST = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
BEST |= {"load_best_model_at_end": True, "save_total_limit": 1, "learning_rate": 0.2}


def lora_with_the_best_model(script):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], lora_dropout=0.1, fan_in_fan_out=True)
    args = script.args(**BEST, eval_on_start=True, metric_for_best_model="loss", greater_is_better=True)
    return transformers.Trainer(
        peft.get_peft_model(gpt(), config), args, train_dataset=rows(), eval_dataset=rows(4)
    )


def best_model(script):
    return transformers.Trainer(gpt(), script.args(**BEST), train_dataset=rows(), eval_dataset=rows(4))


def plateau_and_early_stopping(script):
    each_epoch = dict.fromkeys(["eval_strategy", "save_strategy", "logging_strategy"], "epoch")
    args = script.args(
        **BEST | each_epoch,
        num_train_epochs=20,
        lr_scheduler_type="reduce_lr_on_plateau",
        lr_scheduler_kwargs={"patience": 0, "factor": 0.5},
        per_device_train_batch_size=4,
    )
    callbacks = [transformers.EarlyStoppingCallback(2)]
    return transformers.Trainer(gpt(), args, train_dataset=rows(), eval_dataset=rows(4), callbacks=callbacks)


class Averaging(transformers.TrainerCallback):
    """Has no `state` method. It resets itself, draws, and changes the model in the hooks that run again."""

    def on_train_begin(self, args, state, control, model, **others):
        self.average, self.first = copy.deepcopy(model), copy.deepcopy(model.lm_head.weight.detach())
        self._steps, self.is_new_epoch = 0, False
        state.recent, model.config.boost = collections.deque(maxlen=2), 1.0
        model.transformer.wpe.weight.data.normal_()

    def on_epoch_begin(self, args, state, control, model, **others):
        self.share, self.is_new_epoch = random.uniform(0.1, 0.5), True
        model.transformer.ln_f.weight.data.mul_(0.9)
        model.config.boost, args.logging_steps = model.config.boost * 0.9, 3

    def on_step_end(self, args, state, control, model, **others):
        for mean, each in zip(self.average.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(each.data, 0.9 if self.is_new_epoch else self.share)
        self._steps, self.is_new_epoch = self._steps + 1, False
        control.should_epoch_stop = self._steps == 2
        state.recent.append(self._steps)
        model.config.boost += 0.1 * sum(state.recent) * args.logging_steps
        args.max_grad_norm, args.logging_steps = args.max_grad_norm / 2, 2

    def on_train_end(self, args, state, control, model, **others):
        model.load_state_dict(self.average.state_dict())
        model.lm_head.weight.data.add_(self.first, alpha=self._steps)


class Annealing(transformers.Trainer):
    calls = 0

    def compute_loss(self, model, inputs, **others):
        self.calls += 1
        return super().compute_loss(model, inputs, **others) * self.model.config.boost / self.calls


def stateful_callback_and_subclass(script):
    args = script.args(include_num_input_tokens_seen=True, neftune_noise_alpha=1)
    return Annealing(gpt(), args, train_dataset=rows(), callbacks=[Averaging()])


def closures(script):
    """The factories have returned by the time that training begins."""

    def averaging():
        mean, is_new_epoch, losses, rng = None, False, [], random.Random(0)

        class Callback(transformers.TrainerCallback):
            def on_epoch_begin(self, args, state, control, **others):
                nonlocal is_new_epoch
                is_new_epoch = True

            def on_step_end(self, args, state, control, model, **others):
                nonlocal mean, is_new_epoch
                weight = model.lm_head.weight.data
                mean = weight.clone() if mean is None else mean.lerp(weight, 0.9 if is_new_epoch else 0.5)
                losses.append(rng.random())
                weight.lerp_(mean, sum(losses) / 10)
                is_new_epoch = False

        return Callback()

    def fading(rate):
        calls = {"count": 0}

        def hook(*arguments):
            calls["count"] += 1
            return arguments[-1] * rate ** calls["count"]

        return hook

    model = gpt()
    model.transformer.ln_f.register_forward_hook(fading(0.9))
    model.transformer.wpe.weight.register_hook(fading(0.5))
    return transformers.Trainer(model, script.args(), train_dataset=rows(), callbacks=[averaging()])


class Pruning(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **others):
        if state.global_step % 2 == 0:
            prune.l1_unstructured(model.transformer.h[0].mlp.c_fc, "weight", 0.3)

    def on_train_end(self, args, state, control, model, **others):
        prune.remove(model.transformer.h[0].mlp.c_fc, "weight")


def pruning(script):
    return transformers.Trainer(gpt(), script.args(), train_dataset=rows(), callbacks=[Pruning()])


def adalora_with_fewer_masks(script):
    class Allocating(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **others):
            model.base_model.update_and_allocate(state.global_step)

        def on_epoch_end(self, args, state, control, model, **others):
            collator.mlm_probability -= 0.2
            model.transformer.h[0].attn.c_attn.scaling["default"] *= 2.0

    budget = {"init_r": 4, "target_r": 2, "tinit": 1, "tfinal": 1, "deltaT": 1, "total_step": 6}
    config = peft.AdaLoraConfig(**budget, lora_alpha=8.0, target_modules=["c_attn"], fan_in_fan_out=True)
    model, collator = peft.get_peft_model(gpt(), config), masking()
    return transformers.Trainer(model, script.args(), collator, rows(), callbacks=[Allocating()])


class ShortOfMemory(transformers.Trainer):
    def compute_loss(self, model, inputs, **others):
        loss = super().compute_loss(model, inputs, **others)
        if len(inputs["labels"]) > 3 - (self.state.global_step == self.args.eval_delay > 0):
            raise RuntimeError("CUDA out of memory.")
        return loss


def found_batch_size(script):
    args = script.args(auto_find_batch_size=True, per_device_train_batch_size=5)
    return ShortOfMemory(gpt(), args, train_dataset=rows())


def loss_scaling(script):
    trainer = transformers.Trainer(gpt(), script.args(bf16=True), train_dataset=rows())
    # Accelerate makes one only on a GPU. This one overflows now and then, which skips the step.
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**100, 2.0**14, 2.0**-20, growth_interval=1)
    return trainer


def streaming_with_masks(script):
    args = script.args(max_steps=7, eval_strategy="steps", eval_steps=4)
    return transformers.Trainer(gpt(), args, masking(), train_dataset=stream(12), eval_dataset=rows(4))


class OwnStream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        yield from random.Random(self.passes).sample(rows(), SAMPLES)


def own_stream(script):
    return transformers.Trainer(gpt(), script.args(max_steps=7), train_dataset=OwnStream())


def batches(script):
    trainer = transformers.Trainer(gpt(), script.args(max_steps=7))
    collate = transformers.default_data_collator
    options = {"shuffle": True, "epochs": 1, "last_batch": "short", "collate_fn": collate}
    trainer.get_train_dataloader = lambda: Batches(rows(), global_batch_size=4, **options)
    return trainer


def masks_in_groups_by_length(script):
    args = script.args(train_sampling_strategy="group_by_length", eval_strategy="epoch")
    return transformers.Trainer(gpt(), args, masking(), train_dataset=rows(), eval_dataset=rows(4))


def masks_with_a_seed(script):
    args = script.args(eval_strategy="steps", eval_steps=2)
    return transformers.Trainer(gpt(), args, masking(seed=3), train_dataset=rows(), eval_dataset=rows(4))


def masks_with_a_seed_in_workers(script):
    args = script.args(dataloader_num_workers=1)
    return transformers.Trainer(gpt(), args, masking(seed=3), train_dataset=rows())


class Noisy:
    def __init__(self):
        self.random = random.Random(0)

    def __call__(self, samples):
        batch = transformers.default_data_collator(samples)
        batch["input_ids"][:, 1] = self.random.randrange(WORDS)
        return batch


def streaming_with_a_collators_generator(script):
    args = script.args(max_steps=5, eval_strategy="steps", eval_steps=2)
    return transformers.Trainer(gpt(), args, Noisy(), train_dataset=stream(), eval_dataset=rows(4))


def workers_with_a_collators_generator(script):
    return transformers.Trainer(gpt(), script.args(dataloader_num_workers=2), Noisy(), train_dataset=rows())


PERSISTENT = {"dataloader_persistent_workers": True, "eval_strategy": "steps", "eval_steps": 2}


def persistent_workers(script):
    class Cutting(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            control.should_epoch_stop = state.global_step == 2

    args = script.args(**PERSISTENT, dataloader_num_workers=2)
    trainer = transformers.Trainer(gpt(), args, masking(), rows(20), rows(4), callbacks=[Cutting()])
    trainer.evaluate()  # Its workers start before reknit is attached.
    return trainer


def callback_with_persistent_workers(script):
    class Evaluating(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            if state.global_step % 2:
                trainer.evaluate(held_out)

    args, held_out = script.args(dataloader_persistent_workers=True, dataloader_num_workers=1), rows(4)
    trainer = transformers.Trainer(gpt(), args, masking(), rows(), callbacks=[Evaluating()])
    return trainer


def stream_in_persistent_workers(script):
    args = script.args(**PERSISTENT, dataloader_num_workers=1, max_steps=7)
    return transformers.Trainer(gpt(), args, masking(), train_dataset=OwnStream(), eval_dataset=rows(4))


class Cropping(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.rng = rows(4), random.Random(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        start = self.rng.randrange(3)
        return {name: each[start : start + 3] for name, each in self.rows[index].items()}


def evaluation_with_its_own_generator(script):
    args = script.args(eval_strategy="steps", eval_steps=2)
    return transformers.Trainer(gpt(), args, train_dataset=rows(), eval_dataset=Cropping())


def model_init(script):
    args = script.args(num_train_epochs=1.5, eval_strategy="steps", eval_steps=2, save_strategy="best")
    args.metric_for_best_model, args.greater_is_better = "loss", False
    return transformers.Trainer(model_init=gpt, args=args, train_dataset=rows(), eval_dataset=rows(4))


def seq2seq(script):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes)
    )
    generating = {"predict_with_generate": True, "generation_max_length": 3, "eval_strategy": "epoch"}
    return transformers.Seq2SeqTrainer(
        model,
        script.args(transformers.Seq2SeqTrainingArguments, **generating, optim="adafactor"),
        train_dataset=rows(),
        eval_dataset=rows(4),
        compute_metrics=lambda found: {"sum": int(found.predictions.sum())},
    )


def sft(script):
    import trl

    texts = [{"text": " ".join(f"w{word}" for word in row["input_ids"][1:])} for row in rows()]
    data = datasets.Dataset.from_list(texts)
    args = script.args(trl.SFTConfig, bf16=False, eval_strategy="epoch", logging_steps=4)
    return trl.SFTTrainer(gpt(), args, train_dataset=data, eval_dataset=data, processing_class=tokenizer())


def dpo(script):
    import trl

    words = [[f"w{word}" for word in row["input_ids"][1:]] for row in rows()]
    pairs = [{"prompt": f"{a} {b}", "chosen": f" {c} {d}", "rejected": f" {e}"} for a, b, c, d, e in words]
    args, data = script.args(trl.DPOConfig, bf16=False, logging_steps=4), datasets.Dataset.from_list(pairs)
    return trl.DPOTrainer(gpt(), gpt(), args, train_dataset=data, processing_class=tokenizer())


def grpo(script):
    import trl

    def reward(completions, **others):
        return [float(each.count("1")) for each in completions]

    data = datasets.Dataset.from_list([{"prompt": f"w{4 + number} w9"} for number in range(6)])
    settings = {"num_generations": 3, "max_completion_length": 4, "num_iterations": 2, "logging_steps": 4}
    args = script.args(trl.GRPOConfig, bf16=False, num_train_epochs=1, **settings)
    return trl.GRPOTrainer(gpt(), reward, args, train_dataset=data, processing_class=tokenizer())


def fsdp(script, **options):
    """Accelerate shards only on GPUs, so this tells it that it is on some."""
    from accelerate import FullyShardedDataParallelPlugin
    from accelerate.utils import DistributedType

    trainer = best_model(script)
    state = trainer.accelerator.state
    state.distributed_type, trainer.is_fsdp_enabled = DistributedType.FSDP, True
    options = options or {"fsdp_version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    state.fsdp_plugin = FullyShardedDataParallelPlugin(auto_wrap_policy="transformer_based_wrap", **options)
    return trainer


def fsdp_1(script, use_orig_params=True):
    """Run this in a fork. On a CPU, PyTorch's `to_cpu` would free the memory that a `state_dict` reads."""
    trainer = fsdp(script, fsdp_version=1, use_orig_params=use_orig_params, sync_module_states=False)
    trainer.accelerator.state.device = torch.device("cpu")
    torch.distributed.fsdp._flat_param.FlatParamHandle.to_cpu = contextlib.nullcontext
    return trainer


def fsdp_1_with_flat_parameters(script):
    return fsdp_1(script, use_orig_params=False)


def tensor_parallel(script, data=rows):
    """Accelerate takes a `ParallelismConfig` only on GPUs. Run this in a fork, since it ends that check."""
    from accelerate import ParallelismConfig

    ParallelismConfig._validate_accelerator = lambda self, accelerator: None
    args, sizes = script.args(), {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_attention_heads=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder := script.output_dir.parent / "base")
    layout = None
    if args.world_size > 1:
        torch.distributed.barrier()
        layout = transformers.distributed.DistributedConfig(tp_size=args.world_size)
    model = transformers.LlamaForCausalLM.from_pretrained(folder, distributed_config=layout)
    return transformers.Trainer(model, args, train_dataset=data())


def tensor_parallel_stream(script):
    script.arguments["max_steps"] = 5
    return tensor_parallel(script, stream)


def outcome(trainer, output):
    """Return all that a script can see of its training, but for times and paths."""
    times = ("_runtime", "_per_second", "_time")
    weights = {
        name: (each.full_tensor() if hasattr(each, "full_tensor") else each).tolist()
        for name, each in trainer.model.state_dict().items()
    }
    best = trainer.state.best_model_checkpoint
    return types.SimpleNamespace(
        steps=(output.global_step, trainer.state.epoch, output.training_loss),
        history=[
            {name: repr(value) for name, value in entry.items() if not name.endswith(times)}
            for entry in trainer.state.log_history
        ],
        best=(trainer.state.best_metric, best and best.rpartition("/")[2]),
        weights=weights,
    )
