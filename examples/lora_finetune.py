"""Fine-tunes distilgpt2 with LoRA in a Hugging Face Trainer. Kill a worker, or stop the job and run it again.

reknit run --dir runs/lora examples/lora_finetune.py
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import reknit

CONTEXT, HELD_OUT = 64, 24

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 model's name or folder")
parser.add_argument("--text", type=Path, help="default: Python's language reference")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--output", default="lora-adapter", help="the folder for the adapter")
options = parser.parse_args()

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
# The reference repeats passages, which must not be on both sides of the split.
text = "\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in text.split("\n\n")))
tokens = tokenizer(text, verbose=False)["input_ids"]
chunks = [tokens[start : start + CONTEXT] for start in range(0, len(tokens) - CONTEXT + 1, CONTEXT)]
rows = [{"input_ids": chunk, "labels": chunk} for chunk in chunks]
if len(rows) < 2 * HELD_OUT:
    parser.error(f"it needs at least {2 * HELD_OUT * CONTEXT} tokens of text")

lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, lora_dropout=0.05, fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(options.model), lora)
args = TrainingArguments(
    options.output,
    max_steps=options.steps,
    per_device_train_batch_size=4,
    learning_rate=2e-3,
    logging_steps=5,
    eval_on_start=True,
    eval_strategy="steps",
    eval_steps=30,
    save_strategy="no",
    disable_tqdm=True,
    use_cpu=not torch.cuda.is_available(),  # Or several workers on CPUs would each train alone.
)
trainer = Trainer(model, args, train_dataset=rows[:-HELD_OUT], eval_dataset=rows[-HELD_OUT:])

reknit.transformers.attach(trainer)
trainer.train()
trainer.save_model()

if trainer.is_world_process_zero():
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    print(f"Held-out loss: {losses[0]:.3f} before, {losses[-1]:.3f} after {trainer.state.global_step} steps")
    prompt = tokenizer("A class definition", return_tensors="pt")
    tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(options.model), options.output)
    print(tokenizer.decode(tuned.generate(**prompt, max_new_tokens=20)[0]))
