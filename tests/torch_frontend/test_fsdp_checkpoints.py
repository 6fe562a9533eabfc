"""`torch.distributed.checkpoint`, with sharded models and their optimizers."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as states

import narrowcast.torch as te
import ranks
from narrowcast.recipe import DelayedScaling
from narrowcast.torch import checkpoints
from narrowcast.torch.tensor._tensor import local
from narrowcast_core.checks import UnsupportedError
from torch_fsdp_support import (
    RECIPES,
    adam,
    assert_alike,
    both,
    build,
    load,
    pair,
    sgd,
    shard,
    train,
    whole,
    whole_state,
)

CASES = ("delayed", "opted"), ("mxfp4", "stored")


def resume_and_save(source, target, cases):
    """Loads from `source` into a model that never ran, takes a step, and saves."""
    seen, aside = [], dist.new_group() if dist.is_initialized() else None
    for name, kind in cases:
        model = build(name, kind, seed=bool(source))
        model = shard(model, name, kind) if dist.is_initialized() else model
        optimizer = sgd(model)
        if source:
            load(model, optimizer, source / name / kind)
        seen.append([train(model, name, optimizer), whole_state(model)])
        if kind == "opted":
            dcp.save(both(model, optimizer), checkpoint_id=target / name / kind)
        else:
            where = {"checkpoint_id": target / name / kind, "process_group": aside}
            saving = dcp.async_save(both(model, optimizer), **where)
            for parameter in model.parameters():  # The save has taken its copy.
                parameter.grad = torch.ones_like(parameter)
            optimizer.step()
            saving.result()
    return seen


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_run_resumes_on_other_numbers_of_ranks_bit_for_bit(tmp_path):
    runs = [(model := build(name, kind), sgd(model), name) for name, kind in CASES]
    source = None
    for i, world in enumerate((2, 4, 2, None)):
        arguments = source, tmp_path / str(i), CASES
        got = (
            ranks.run(world, resume_and_save, *arguments)[-1]
            if world
            else resume_and_save(*arguments)
        )
        want = [[train(model, name, step), whole_state(model)] for model, step, name in runs]
        assert_alike(got, want, world)
        source = arguments[1]


def assert_same_step(name, *runs):
    """The weights after it show the optimizer's state too."""
    assert_alike(*([train(model, name, step, (4,)), whole_state(model)] for model, step in runs))


def long_history(path):
    recipe = DelayedScaling(amax_history_len=1100)
    saved, loaded = (shard(build("delayed", seed=seed), "delayed", "plain") for seed in (0, 1))
    optimizers = [torch.optim.AdamW(model.parameters()) for model in (saved, loaded)]
    train(saved, recipe, optimizers[0], range(2))
    dcp.save(both(saved, optimizers[0]), checkpoint_id=path)
    load(loaded, optimizers[1], path)
    assert loaded[0].state_dict()["_extra_state"].shape == (3, 1102)
    assert_same_step(recipe, (loaded, optimizers[1]), (saved, optimizers[0]))


def narrow_state(path):
    options = {"exp_avg_dtype": torch.uint8, "master_weight_dtype": torch.float16}
    saved, loaded = (shard(build("row", "stored", seed), "row", "stored") for seed in (0, 1))
    optimizers = adam(saved, **options), adam(loaded, **options)
    train(saved, "row", optimizers[0])
    saved[2].k_bias.grad = torch.ones_like(saved[2].k_bias)
    optimizers[0].step()  # The others now have counts of their own.
    saved.zero_grad()
    dcp.save(both(saved, optimizers[0]), checkpoint_id=path)
    with pytest.raises(ValueError, match="saved as exp_avg:uint8, and its numbers were cast"):
        load(loaded, adam(loaded, master_weight_dtype=torch.float16), path)
    load(loaded, optimizers[1], path)
    assert_same_step("row", (loaded, optimizers[1]), (saved, optimizers[0]))


def full_state():
    name = "mxfp4"
    alone, sharded = pair(name, "stored")
    optimizers = sgd(alone), sgd(sharded)
    for model, optimizer in zip((alone, sharded), optimizers, strict=True):
        train(model, name, optimizer)
    offloaded = both(sharded, optimizers[1], full_state_dict=True, cpu_offload=True)
    assert_alike(offloaded["model"], {} if dist.get_rank() else whole_state(alone))

    state, fresh = both(sharded, optimizers[1], full_state_dict=True), build(name, "stored", 1)
    optimizer = sgd(shard(fresh, name, "stored"))
    full = states.StateDictOptions(full_state_dict=True)
    states.set_model_state_dict(fresh, dict(state["model"]), options=full)
    states.set_optimizer_state_dict(fresh, optimizer, state["optimizer"], options=full)
    assert_same_step(name, (fresh, optimizer), (alone, optimizers[0]))

    # Codes into high precision and into another recipe. Then rank 0's high precision into codes.
    for other, kind in ("current", "plain"), ("block", "stored"):
        one, many = pair(other, kind)
        one.load_state_dict(state["model"])
        states.set_model_state_dict(many, dict(state["model"]), options=full)
        assert_alike(whole_state(many), whole_state(one), other)
    values = checkpoints.dequantize_state_dict(build(name, seed=2).state_dict())
    one.load_state_dict(values)
    sent = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, strict=False)
    states.set_model_state_dict(many, {} if dist.get_rank() else values, options=sent)
    assert_alike(whole_state(many), whole_state(one))
    with pytest.raises(UnsupportedError, match="broadcast_from_rank0 cannot carry"):
        states.set_model_state_dict(many, {} if dist.get_rank() else one.state_dict(), options=sent)


def wrapped(path):
    def converted(seed):
        torch.manual_seed(seed)
        layers = [torch.nn.Sequential(torch.nn.Linear(24, 24)) for _ in range(3)]
        model = te.convert(torch.nn.Sequential(*layers), RECIPES["row"], quantize_weights=True)
        if seed:
            model[0], model[1] = (
                torch.compile(model[0], backend="eager"),
                torch.compile(checkpoint_wrapper(model[1]), backend="eager"),
            )
        return shard(model, "row", "stored")

    saved, loaded = converted(0), converted(1)
    dcp.save(states.get_model_state_dict(saved), checkpoint_id=path)
    dcp.load(state := states.get_model_state_dict(loaded), checkpoint_id=path)
    states.set_model_state_dict(loaded, state)
    assert_alike(*(list(whole_state(model).values()) for model in (loaded, saved)))


def refusals(path):
    alone, sharded = pair("current", "stored")
    with pytest.raises(
        UnsupportedError, match=r"0.weight is sharded.*torch.distributed.checkpoint"
    ):
        checkpoints.save(path / "run.safetensors", sharded)
    with pytest.raises(checkpoints.CheckpointError, match=r"0\.weight is a shard"):
        checkpoints.dequantize_state_dict(sharded.state_dict())
    with pytest.raises(UnsupportedError, match="take no mul_"):
        sharded.state_dict()["0.weight.scales"].mul_(2)
    dcp.save(alone.state_dict(), checkpoint_id=path)
    for model in pair("current", "stored"):  # Its master weights must start from what is loaded.
        dcp.load(model.state_dict(), checkpoint_id=path)
        assert local(model[0].weight).get_high_precision_init_val() is None
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load(pair("current", "plain")[1].state_dict(), checkpoint_id=path)
    with torch.device("meta"):
        empty = shard(build("current", "stored", device="meta"), "current", "stored")
    empty.load_state_dict(sharded.state_dict(), assign=True)
    assert_alike(train(empty, "current"), train(alone, "current"))
    assert_alike(whole(empty[0].weight), alone[0].weight.dequantize().detach())


def split_by_tp_group(path):
    saved, loaded = (
        te.Linear(8, 8, parallel_mode="column", tp_group=dist.group.WORLD) for _ in range(2)
    )
    with pytest.raises(dcp.CheckpointException, match="would keep only one rank's"):
        dcp.save(saved.state_dict(), checkpoint_id=path)
    with pytest.raises(UnsupportedError, match="would keep only one rank's"):
        dcp.async_save(both(saved, sgd(saved), cpu_offload=True), checkpoint_id=path)
    with pytest.raises(UnsupportedError, match="full_state_dict=True cannot join"):
        both(saved, sgd(saved), full_state_dict=True)
    with pytest.raises(UnsupportedError, match="which export cannot join"):
        te.export.named_tensors(saved, "current")
    own = {"checkpoint_id": path / str(dist.get_rank()), "process_group": dist.new_subgroups(1)[0]}
    dcp.save(saved.state_dict(), **own)
    dcp.load(loaded.state_dict(), **own)
    assert_alike(whole_state(loaded), whole_state(saved))


def in_turn(path):
    for check in long_history, narrow_state, wrapped, refusals, split_by_tp_group:
        check(path / check.__name__)
    full_state()


def test_histories_narrow_state_wrappers_and_full_state_dicts(tmp_path):
    ranks.run(2, in_turn, tmp_path)
