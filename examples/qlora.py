"""QLoRA with peft and Trainer: load in nf4, train adapters, merge, save, load again and generate.

Needs transformers, accelerate and peft.
"""

import tempfile
from collections.abc import Sequence
from typing import Any

import peft
import torch
import transformers

import language_model
from roundel.transformers import RoundelConfig

Causal: Any = transformers.AutoModelForCausalLM


def main(arguments: Sequence[str] | None = None) -> None:
    parser = language_model.argument_parser(__doc__, steps=60)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct", lr=1e-3)
    options = parser.parse_args(arguments)
    model, rows = language_model.load(options, quantization_config=RoundelConfig("nf4"))
    training, held_out = language_model.split(rows)

    def report(label: str, model: Any) -> None:
        size = model.get_memory_footprint() / 1e6
        language_model.report(f"{label}, {size:.1f} MB", model, held_out)

    report("nf4", model)
    transformers.set_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=8)
    prepare: Any = peft.prepare_model_for_kbit_training
    adapted: Any = peft.get_peft_model(prepare(model), lora)
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            learning_rate=options.lr,
            per_device_train_batch_size=options.batch,
            dataloader_pin_memory=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        examples: Any = [{"input_ids": row, "labels": row} for row in training]
        transformers.Trainer(adapted, settings, train_dataset=examples).train()
        report("trained", adapted)
        adapted.merge_and_unload().save_pretrained(folder)
        merged = Causal.from_pretrained(folder)
    report("merged and loaded again", merged)

    prompt = held_out[:1, :8]
    mask = torch.ones_like(prompt)
    tokens = merged.generate(prompt, attention_mask=mask, do_sample=False, max_new_tokens=24)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    print(f"generated: {tokenizer.decode(tokens[0])!r}")


if __name__ == "__main__":
    main()
