"""Fine-tune a language model with the transformers Trainer and Roundel's 8-bit AdamW.

Stop it, and run it again with --resume: it ends with the same weights, bit for bit, as if it had
not been stopped. Needs transformers and accelerate.
"""

from collections.abc import Sequence
from pathlib import Path

from transformers import Trainer, TrainingArguments

import language_model
from roundel.torch.optim import AdamW


def main(arguments: Sequence[str] | None = None) -> None:
    parser = language_model.argument_parser(__doc__, steps=40)
    parser.add_argument("output", type=Path, help="the folder for checkpoints")
    language_model.add_count(parser, "--save-steps", 20, "steps between checkpoints")
    parser.add_argument("--resume", type=Path, metavar="FOLDER", help="as OUTPUT/checkpoint-20")
    options = parser.parse_args(arguments)
    if options.resume and not (options.resume / "optimizer.pt").is_file():
        parser.error(f"--resume is {options.resume}, but must be a checkpoint with an optimizer.pt")
    model, rows = language_model.load(options)

    trainer = Trainer(
        model,
        TrainingArguments(
            output_dir=str(options.output),
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            save_steps=options.save_steps,
            logging_steps=10,
            dataloader_pin_memory=False,
        ),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        # The Trainer makes the parameter groups, but passes on only their weight decay: the
        # learning rate and the betas of TrainingArguments do not reach an optimizer given here.
        optimizer_cls_and_kwargs=(AdamW, {"lr": options.lr, "seed": 0}),
    )
    trainer.train(resume_from_checkpoint=options.resume and str(options.resume))


if __name__ == "__main__":
    main()
