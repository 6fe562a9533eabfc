"""`MoE`, against every expert run on every token; and on many devices, against one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType

import narrowcast as nc
import narrowcast.jax as te
from jax_mesh_support import collectives, compiled_on, make_mesh, put
from jax_support import assert_equal, assert_same_up_to_summation, quantized
from narrowcast.jax import _expert_exchange as exchange
from narrowcast.jax.sharding import global_shard_guard
from support import STEADY, normal

H, F, E, K = 32, 16, 8, 2
X, G = normal(4, 6, H), normal(4, 6, H, seed=1)
PARAMS = {
    "router_kernel": normal(H, E) / 4,
    "wi_kernel": normal(E, H, 2, F) / 6,
    "wo_kernel": normal(E, F, H) / 4,
}
MODEL = te.flax.MoE(H, F, E, K, aux_loss_coeff=0.5)
EXPERTS = te.MeshResource(ep_resource="experts")


def plain(variables, x):
    router, wi, wo = (variables["params"][name] for name in PARAMS)
    logits = x @ router
    chosen = logits >= jnp.sort(logits)[..., -K, None]
    probs = jax.nn.softmax(jnp.where(chosen, logits, -jnp.inf))
    gate, up = jnp.einsum("bsh,ehnf->nbsef", x, wi)
    y = jnp.einsum("bsef,efh,bse->bsh", jax.nn.silu(gate) * up, wo, probs)
    return y, 0.5 * E / K * jax.nn.softmax(logits).mean((0, 1)) @ chosen.mean((0, 1))


def training(apply):
    """Gives the gradients of the variables and of x, and then the results."""

    def loss(variables, x):
        y, aux = apply(variables, x)
        return (y * G[: len(y), : y.shape[1]]).sum() + aux, (y, aux)

    return jax.grad(loss, (0, 1), has_aux=True)


def with_state():
    shapes = jax.eval_shape(MODEL.init, jax.random.key(0), X)["fp8_metas"]
    fresh = {
        name: np.full(x.shape, "scale" in name or "uses" in name, np.float32)
        for name, x in shapes.items()
    }
    return {"params": PARAMS, "fp8_metas": fresh}


def test_it_is_the_weighted_sum_of_the_chosen_experts():
    got, want = (jax.jit(training(f))({"params": PARAMS}, X) for f in (MODEL.apply, plain))
    assert_same_up_to_summation(got, want)


def test_nnx_is_linen_and_the_bias_only_chooses():
    options = {"score_function": "sigmoid", "expert_bias": True, "scaling_factor": 2.5}
    ours = nnx.eval_shape(lambda: te.nnx.MoE(H, F, E, K, **options, rngs=nnx.Rngs(0)))
    assert set(nnx.state(ours, nnx.Param)) == set(PARAMS)
    assert ours.x_1_scale.shape == (E, 1)
    bias = np.float32([0, 9, 0, 0, 0, 0, 5, 0])
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), nnx.to_pure_dict(nnx.state(ours)))
    nnx.update(ours, state | PARAMS | {"router_bias": bias})
    linen = te.flax.MoE(H, F, E, K, **options)
    variables = {"params": PARAMS, "router": {"router_bias": bias}}
    y, aux, loads = nnx.jit(lambda m: m(X, return_tokens_per_expert=True))(ours)
    assert_same_up_to_summation(y, jax.jit(linen.apply)(variables, X)[0])
    assert_equal((aux, loads), (0, np.int32([0, 24, 0, 0, 0, 0, 24, 0])))
    with pytest.raises(ValueError, match="needs the collection 'router'"):
        linen.apply({"params": PARAMS}, X)


def test_experts_on_other_devices_change_nothing():
    """Delayed scales depend on no device's own rows, so data parallelism does not change them."""
    mesh = make_mesh(AxisType.Explicit, data=2, experts=2)
    resource = te.MeshResource(fsdp_resource="data", ep_resource="experts")
    with quantized("delayed"):
        variables = with_state()
        want = jax.jit(training(MODEL.apply))(variables, X)
        with jax.set_mesh(mesh), global_shard_guard(resource):
            boxed = jax.eval_shape(MODEL.init, jax.random.key(0), X)
            rules = te.flax.extend_logical_axis_rules(())
            specs = nn.logical_to_mesh(nn.get_partition_spec(boxed), rules)
        assert specs["params"]["wo_kernel"] == jax.P("experts", None, "data")
        given = put(mesh, (variables, X), (specs, jax.P(("data", "experts"))))
        step = compiled_on(mesh, resource, training(MODEL.apply), *given)
    assert_same_up_to_summation(step(*given), want)
    assert not any(each.shape[-2:] == (6, H) for each in collectives(step, "all-gather"))


def test_no_token_is_dropped_when_one_device_gets_all_of_an_odd_number():
    x = np.abs(X[:1, :5])
    variables = {
        "params": PARAMS
        | {"router_kernel": np.abs(PARAMS["router_kernel"]) * np.float32([0] * 6 + [1, 1])}
    }
    step = compiled_on(make_mesh(experts=4), EXPERTS, training(MODEL.apply), variables, x)
    assert_same_up_to_summation(step(variables, x), jax.jit(training(plain))(variables, x))


def test_tokens_travel_as_codes():
    """They are rounded already, so the weight gradient's second rounding starts from the same."""
    x = nc.quantize(jnp.asarray(X), STEADY["block"].plan().fprop.lhs).dequantize()
    variables = {"params": PARAMS}
    with quantized("block"):
        want = jax.jit(training(MODEL.apply))(variables, x)
        step = compiled_on(make_mesh(experts=2), EXPERTS, training(MODEL.apply), variables, x)
    assert_same_up_to_summation(step(variables, x), want)
    moved = [each.dtype for each in collectives(step, "all-to-all") if each.shape[-1] >= H // 2]
    assert (moved.count("u8"), moved.count("f32")) == (2, 6)  # A result for each device.


def test_inside_shard_map_with_held_kernels():
    mesh, model = make_mesh(experts=2), te.flax.MoE(H, F, E, K)
    with quantized("current"):
        held = te.flax.quantize_params(model, {"params": PARAMS}, X)
        assert held["params"]["wi_kernel"].scales().shape[0] == E
        want = jax.jit(model.apply)({"params": PARAMS}, X)
        by_expert = jax.P("experts")
        specs = {"params": dict(zip(PARAMS, (jax.P(), by_expert, by_expert), strict=True))}
        with jax.set_mesh(mesh), global_shard_guard(EXPERTS):
            apply = jax.shard_map(
                model.apply, in_specs=(specs, by_expert), out_specs=(by_expert, jax.P())
            )
            got = jax.jit(apply)(held, X)
    assert_same_up_to_summation(got, want)


def test_each_device_has_experts_of_its_own():
    """From one key; and on an axis that FSDP has too."""
    model = MODEL.clone(kernel_init=lambda key, *like: jnp.full(like[0], key[0] % 997, like[1]))

    def init(key):
        return nn.unbox(model.init(key, X))["params"]["wo_kernel"]

    key = jax.random.PRNGKey(0)
    want = jax.device_get(jax.jit(init)(key))
    resource = te.MeshResource(fsdp_resource="experts", ep_resource="experts")
    with jax.set_mesh(make_mesh(experts=2)), global_shard_guard(resource):
        inside = jax.shard_map(init, in_specs=jax.P(), out_specs=jax.P("experts"))
        assert_equal(jax.jit(inside)(np.asarray(key)), want)
        rules = te.flax.extend_logical_axis_rules(())
    assert nn.logical_to_mesh_axes(MODEL.kernel_axes_2, rules) == jax.P("experts", None, None)


def documented(operand, output, starts, sizes, targets, arriving, axis_name):
    """`lax.ragged_all_to_all`. It gives NaNs if sizes disagree, or runs overlap or do not fit."""
    sources, starts, sizes, targets = jax.lax.all_gather(
        (operand, starts, sizes, targets), axis_name
    )
    starts, sizes, targets = (
        x.reshape(len(x), len(x), -1, 1)[:, jax.lax.axis_index(axis_name)]
        for x in (starts, sizes, targets)
    )
    place = jnp.arange(len(output)) - targets
    hits = (place >= 0) & (place < sizes)
    reads = hits[..., None] & ((starts + place)[..., None] == jnp.arange(len(operand)))
    moved = jnp.einsum("deri,diw->rw", reads.astype(operand.dtype), sources)
    fits = (reads.sum((2, 3)).ravel() == arriving).all() & (sizes.ravel() == arriving).all()
    fits &= hits.sum((0, 1)).max() <= 1
    return jnp.where(fits, jnp.where(hits.any((0, 1))[:, None], moved, output), jnp.nan)


def test_the_ragged_exchange_follows_jaxs_documentation(monkeypatch):
    """Three devices have two experts each. The first is sent all it has room for, the last none."""
    monkeypatch.setattr(exchange, "_padded", exchange._ragged)
    monkeypatch.setattr(jax.lax, "ragged_all_to_all", documented)
    counts = np.int32([[2, 2, 0, 2, 0, 0], [2, 2, 1, 1, 0, 0], [2, 2, 1, 0, 0, 0]])
    experts = np.stack([np.repeat(range(7), [*each, 6 - each.sum()]) for each in counts]).ravel()
    order = np.argsort(experts, stable=True)
    places = np.concatenate([np.arange(12), 12 + np.arange(5)])
    rows, g = normal(36, 2), normal(18, 2)
    want = np.zeros_like(g), np.zeros_like(rows)
    want[0][order[:17]], want[1][places] = rows[places], g[order[:17]]

    def both_ways(counts, rows, g):
        link, ends = exchange.Link.of("experts", 2, 3, 2), exchange.runs(counts[0], "experts")
        back, pullback = jax.vjp(lambda rows: exchange.send_back(link, rows, *ends), rows)
        return back, *pullback(g)

    with jax.set_mesh(make_mesh(experts=3)):
        run = jax.shard_map(both_ways, in_specs=jax.P("experts"), out_specs=jax.P("experts"))
        assert_equal(jax.jit(run)(counts, rows, g), want)


def test_a_gpu_sends_only_the_rows_that_there_are_and_codes_are_optional():
    model = MODEL.clone(quantize_dispatch=False)
    with jax.set_mesh(make_mesh(experts=2)), global_shard_guard(EXPERTS), quantized("row"):
        traced = jax.jit(model.apply).trace({"params": PARAMS}, X)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@ragged_all_to_all") == 3  # Tokens, probabilities, results: no scales.
    assert "stablehlo.all_to_all" not in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topk": 9}, "more than the 8 experts"),
        ({"expert_bias": True}, "expert_bias=True needs score_function"),
        ({"num_groups": 3, "group_topk": 1}, "must divide the 8 experts"),
        ({"aux_loss_coeff": -1.0}, "aux_loss_coeff must be a number"),
        ({"activation": "swish"}, "activation must be"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ValueError, match=message):
        te.flax.MoE(H, F, E, **{"topk": K} | options)


def test_wrong_inputs():
    with pytest.raises(ValueError, match="hidden_size=32"):
        MODEL.apply({"params": PARAMS}, X[..., 1:])
    with (
        jax.set_mesh(make_mesh(experts=3)),
        global_shard_guard(EXPERTS),
        pytest.raises(ValueError, match="split num_experts=8 evenly"),
    ):
        MODEL.apply({"params": PARAMS}, X)
