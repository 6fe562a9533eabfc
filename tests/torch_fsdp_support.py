"""What the tests of sharded models share. Every rank is given the same batch, so the mean of their
gradients is exact, and a sharded run must have the bits of a run that is not."""

import contextlib

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import narrowcast.torch as te
from narrowcast.recipe import MXFP4BlockScaling
from support import STEADY
from torch_support import DEVICE, assert_equal, randn

RECIPES = STEADY | {"hadamard": MXFP4BlockScaling(use_hadamard=True)}
KINDS = "plain", "opted", "stored"
WIDTH = 40


def build(name, kind="plain", seed=0, device=DEVICE, **options):
    """Shards cut blocks and bytes, and are uneven. Of 4 ranks, the last has none of the 3 rows."""
    torch.manual_seed(seed)
    storing = te.quantized_model_init(kind == "stored", RECIPES[name], True, emulate=True)
    with storing:
        return torch.nn.Sequential(
            te.Linear(WIDTH, 150, device=device, **options),
            te.LayerNormMLP(150, 33, bias=False, device=device, **options),
            te.LayerNormLinear(
                150, 40, parameters_split={"q": 37, "k": 3}, device=device, **options
            ),
        )


def shard(model, name, kind, mesh=None, **options):
    mesh = mesh or init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    for layer in model[:-1]:
        fully_shard(layer, mesh=mesh, **options)
    fully_shard(model, mesh=mesh, **options)
    if kind == "opted":
        te.distributed.enable_quantized_all_gather(model, RECIPES[name], emulate=True)
    return model


def pair(name, kind, **options):
    """A model, and the same sharded."""
    return build(name, kind), shard(build(name, kind), name, kind, **options)


def adam(model, **options):
    return te.optimizers.FusedAdam(model.parameters(), 0.02, master_weights=True, **options)


def sgd(model):
    """PyTorch's own Adam kernel, which serves fp32 on a CPU, rounds by a value's position."""
    return te.optimizers.FusedSGD(model.parameters(), 0.05, 0.9, master_weights=True)


def under(name):
    if name is None:
        return contextlib.nullcontext()
    return te.autocast(recipe=RECIPES.get(name, name), emulate=True)


def whole(x):
    return (x.full_tensor() if hasattr(x, "full_tensor") else x).detach()


def train(model, name, optimizer=None, seeds=(0,), rows=8, dtype=torch.float32):
    """For each step: the output, the input's gradient, and any that no optimizer takes."""
    seen = []
    for seed in seeds:
        x = randn(rows, WIDTH, seed=seed).to(dtype).requires_grad_()
        with under(name):
            y = model(x)
        y.backward(randn(*y.shape, seed=seed + 50).to(y.dtype))
        seen.append([y.detach(), x.grad])
        if optimizer:
            optimizer.step()
        else:
            seen[-1] += [whole(p.grad).to(dtype) for p in model.parameters() if p.dim() == 2]
        model.zero_grad()
    return seen


def whole_state(model):
    return {
        key: whole(x).as_subclass(torch.Tensor).clone() for key, x in model.state_dict().items()
    }


def assert_alike(got, want, *notes):
    try:
        assert_equal(got, want)
    except AssertionError as error:
        raise AssertionError(f"{notes}: {error}") from None


def both(model, optimizer, **options):
    found = states.get_state_dict(model, optimizer, options=states.StateDictOptions(**options))
    return dict(zip(("model", "optimizer"), found, strict=True))


def load(model, optimizer, path):
    dcp.load(state := both(model, optimizer), checkpoint_id=path)
    given = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    states.set_state_dict(model, optimizer, **given)
