"""Trains a small Llama with FSDP2 and tensor parallelism. Run again, it resumes where it saved.

torchrun --standalone --nproc-per-node 4 examples/llama_parallel.py --tp 2 --checkpoints run
"""

import argparse
import os
from pathlib import Path
from typing import Any

import _arguments
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.nn import functional

import narrowcast.torch as te
from narrowcast.cli.demo import text
from narrowcast.torch.attention.rope import apply_rotary_pos_emb
from narrowcast.torch.distributed import enable_quantized_all_gather
from narrowcast.torch.distributed.parallel import (
    ColwiseParallel,
    PrepareQuantizedModuleInput,
    RowwiseParallel,
)
from narrowcast.torch.optimizers import FusedAdam

HEAD, BYTES = 32, 256


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, False) for _ in range(4))

    def forward(self, x: Tensor, angles: Tensor) -> Any:
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD)) for layer in (self.q, self.k, self.v))
        q, k = (apply_rotary_pos_emb(t, angles, "bshd") for t in (q, k))
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(width, 4 * width, False) for _ in range(2))
        self.down = nn.Linear(4 * width, width, False)

    def forward(self, x: Tensor) -> Any:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.attention = te.RMSNorm(width), Attention(width)
        self.mlp_norm, self.mlp = te.RMSNorm(width), MLP(width)

    def forward(self, x: Tensor, angles: Tensor) -> Any:
        x = x + self.attention(self.attention_norm(x), angles)
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.rope = nn.Embedding(BYTES, width), te.RotaryPositionEmbedding(HEAD)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm, self.head = te.RMSNorm(width), nn.Linear(width, BYTES, False)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x, angles = self.embedding(tokens), self.rope(tokens.shape[1])
        for block in self.blocks:
            x = block(x, angles)
        logits = self.head(self.norm(x)).flatten(0, 1).float()
        return functional.cross_entropy(logits, targets.flatten())


def parallelize(model: Llama, mesh: DeviceMesh) -> None:
    """Between the layers, each tensor-parallel rank has a part of every sequence."""
    tokens = Shard(1)
    plan = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=tokens),
        "blocks.*.*_norm": SequenceParallel(),
        "blocks.*.attention": PrepareQuantizedModuleInput(
            input_layouts=(tokens, None), desired_input_layouts=(Replicate(), None)
        ),
        "blocks.*.attention.[qkv]": ColwiseParallel(),
        "blocks.*.attention.out": RowwiseParallel(output_layouts=tokens),
        "blocks.*.mlp": PrepareQuantizedModuleInput(
            input_layouts=tokens, desired_input_layouts=Replicate()
        ),
        "blocks.*.mlp.gate": ColwiseParallel(),
        "blocks.*.mlp.up": ColwiseParallel(),
        "blocks.*.mlp.down": RowwiseParallel(output_layouts=tokens),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=tokens, output_layouts=Replicate()),
    }
    parallelize_module(model, mesh["tp"], plan)
    dtype = torch.bfloat16 if mesh.device_type == "cuda" else None
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    enable_quantized_all_gather(model)


def parse(given: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=Path, required=True, help="a folder")
    parser.add_argument("--text", type=Path, help="default: Python's reference manual")
    parser.add_argument("--recipe", choices=_arguments.RECIPES, default="current")
    for name, default, meaning in (
        ("tp", 1, "the ranks that share each layer"),
        ("steps", 100, "in all, those of earlier runs included"),
        ("save-every", 20, "steps"),
        ("batch", 16, "sequences in a step, over all ranks"),
        ("length", 256, "bytes in a sequence"),
        ("width", 256, "of the model"),
        ("layers", 2, "of the model"),
    ):
        described = f"{meaning} (default: %(default)s)"
        parser.add_argument(f"--{name}", type=_arguments.positive, default=default, help=described)
    return parser.parse_args(given)


def train(arguments: argparse.Namespace, device: torch.device) -> None:
    ranks, tp, length = dist.get_world_size(), arguments.tp, arguments.length
    for name, size, parts in (
        ("the number of ranks", ranks, tp),
        ("--batch", arguments.batch, max(ranks // tp, 1)),
        ("--length", length, tp),
        ("--width", arguments.width, HEAD * tp),
    ):
        if size % parts:
            _arguments.fail(f"with --tp {tp}, {name} must be a multiple of {parts}; got {size}")
    try:
        data = torch.frombuffer(
            bytearray(text.read(arguments.text) if arguments.text else text.builtin()) + b"\n",
            dtype=torch.uint8,
        )
    except ValueError as error:
        _arguments.fail(error)
    if len(data) <= length:
        _arguments.fail(f"the text has {len(data) - 1} bytes, fewer than --length {length}")

    mesh = init_device_mesh(device.type, (ranks // tp, tp), mesh_dim_names=("dp", "tp"))
    background = dist.new_group(backend="gloo")  # A save's collectives run beside the training's.
    torch.manual_seed(0)
    model = Llama(arguments.width, arguments.layers).to(device)
    te.convert(model, _arguments.RECIPES[arguments.recipe], skip="head", emulate=True)
    parallelize(model, mesh)
    optimizer = FusedAdam(model.parameters(), lr=2e-3)

    def state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    # The metadata is written last, so a save that was cut short has none.
    saved = [path.parent.name for path in arguments.checkpoints.glob("*/.metadata")]
    done = max((int(name) for name in saved if name.isdecimal()), default=0)
    saving: Any = None
    if done:
        dcp.load(loaded := state(), checkpoint_id=arguments.checkpoints / str(done))  # type: ignore[attr-defined]
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )

    for step in range(done + 1, arguments.steps + 1):
        torch.manual_seed(step)  # For the batch, and for stochastic rounding.
        batch = data.unfold(0, length + 1, 1)[torch.randint(len(data) - length, (arguments.batch,))]
        batch = batch.chunk(ranks // tp)[mesh["dp"].get_local_rank()].to(device, torch.long)
        loss = model(batch[:, :-1], batch[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach() / ranks)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.9g}", flush=True)
        if step % arguments.save_every == 0:
            if saving:
                saving.result()
            folder = arguments.checkpoints / str(step)
            saving = dcp.async_save(state(), checkpoint_id=folder, process_group=background)  # type: ignore[attr-defined]
    if saving:
        saving.result()


def main() -> None:
    arguments, device = parse(None), torch.device("cpu")
    if "LOCAL_RANK" not in os.environ:
        _arguments.fail("start this example with torchrun; --help shows how")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(arguments, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
