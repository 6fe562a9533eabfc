"""Fine-tunes a Hugging Face language model in FP8 or FP4, with the stock Trainer."""

import tempfile
from pathlib import Path
from typing import Any

import _arguments
import _inputs
import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

import narrowcast as nc

HELD_OUT = 4
"""The windows at the end of the text that are not trained on."""


class PrintLoss(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **rest: Any) -> None:
        if "loss" in logs:
            print(f"step {state.global_step}: loss {logs['loss']:.3f}", flush=True)


def main() -> None:
    parser = _inputs.parser(__doc__, length=256)
    parser.add_argument("--recipe", choices=_arguments.RECIPES, help="default: this machine's")
    parser.add_argument("--emulate", action="store_true", help="allow a recipe that the GPU lacks")
    parser.add_argument("--steps", type=_arguments.positive, default=20, help="default: 20")
    parser.add_argument("--batch", type=_arguments.positive, default=2, help="default: 2")
    parser.add_argument(
        "--lora", type=_arguments.positive, metavar="RANK", help="train adapters only"
    )
    parser.add_argument("--output", type=Path, help="a folder to save the model in")
    arguments = parser.parse_args()
    model, tokenizer, rows = _inputs.load(arguments, HELD_OUT + arguments.batch)
    examples = [{"input_ids": row, "labels": row} for row in rows]

    try:
        recipe = _arguments.RECIPES.get(arguments.recipe)
        nc.torch.convert(model, recipe, emulate=arguments.emulate, report=True)
        if arguments.output:
            arguments.output.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        _arguments.fail(error)
    if arguments.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=arguments.lora, task_type="CAUSAL_LM"))

    gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch,
            max_steps=arguments.steps,
            per_device_train_batch_size=arguments.batch,
            per_device_eval_batch_size=arguments.batch,
            learning_rate=2e-3 if arguments.lora else 1e-4,
            bf16=gpu and torch.cuda.is_bf16_supported(),
            dataloader_pin_memory=gpu,
            logging_steps=5,
            save_strategy="no",
            disable_tqdm=True,
        )
        train, held_out = examples[:-HELD_OUT], examples[-HELD_OUT:]
        trainer = Trainer(model, settings, None, train, held_out, callbacks=[PrintLoss()])
        trainer.remove_callback(PrinterCallback)
        with nc.torch.autocast(enabled=False):
            before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
    print(f"held-out loss: {before:.3f} for the original, {after:.3f} now")

    prompt = rows[-1:, : arguments.length // 8 + 1].to(model.device)
    room = min(40, arguments.length - prompt.shape[1])
    sample = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=room)
    print(tokenizer.decode(sample[0]))

    if arguments.output:  # The stock class loads it, with or without narrowcast.
        (model.merge_and_unload() if arguments.lora else model).save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)
        print(f"saved in {arguments.output}")


if __name__ == "__main__":
    main()
