"""What the Hugging Face examples share: their arguments, the model and the text."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from _arguments import fail, positive

from narrowcast.cli.demo import text

try:
    import transformers
except ImportError:
    fail("this example needs more packages: pip install transformers accelerate peft")


def parser(description: str | None, length: int) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on the Hugging Face Hub, or a folder (default: %(default)s)",
    )
    made.add_argument("--text", type=Path, help="a text file (default: Python's reference manual)")
    made.add_argument(
        "--length", type=positive, default=length, help="tokens in a window (default: %(default)s)"
    )
    return made


def load(arguments: argparse.Namespace, windows: int) -> tuple[Any, Any, torch.Tensor]:
    """The model in float32, its tokenizer, and the text as at least that many rows of tokens."""
    name, length = arguments.model, arguments.length
    if length < 2:
        fail(f"--length must be 2 or more, since one token predicts the next; got {length}")
    try:
        content = (text.read(arguments.text) if arguments.text else text.builtin()).decode()
    except ValueError as error:
        fail(error)

    logging: Any = transformers.logging
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        fail(
            f"--model {name!r} must be a causal language model's name on the Hugging Face Hub, or "
            f"a folder that holds one and its tokenizer: {str(error).splitlines()[0]}"
        )
    if length > (most := getattr(model.config, "max_position_embeddings", length)):
        fail(f"--length {length} is more than the model's {most} positions")

    tokens = tokenizer(content, add_special_tokens=False)["input_ids"]
    if len(tokens) < windows * length:
        fail(
            f"the text has {len(tokens)} tokens, and {windows} x {length} are needed; "
            "give a longer --text or a shorter --length"
        )
    rows = torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer, rows
