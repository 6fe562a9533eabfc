"""`grouped_dense` and `grouped_mlp`, against `dense` on each group's rows."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import narrowcast.jax as te
from jax_mesh_support import make_mesh, put
from jax_support import assert_equal, assert_same_up_to_summation, layer, quantizers, step
from narrowcast.jax import _experts
from narrowcast.jax.dense import dense, grouped_dense
from narrowcast.jax.grouped_mlp import grouped_mlp
from narrowcast.jax.quantize import QuantizerFactory, noop_quantizer_set
from narrowcast_core.checks import UnsupportedError
from support import STEADY, normal

E, K, N = 3, 64, 48
SIZES = 5, 133, 1
X, G = normal(139, K), normal(139, N)
W, BIAS = normal(E, K, N), normal(E, N)


def sets(recipe, groups=E):
    if recipe is None:
        return noop_quantizer_set
    return QuantizerFactory.create_set(fp8_recipe=STEADY[recipe], n_groups=groups, emulate=True)


def product(sizes, x, w, bias, q):
    return grouped_dense(x, w, sizes, bias=bias, quantizer_set=q)


@jax.jit
def train(sizes, g, *operands):
    return step(lambda *operands: product(sizes, *operands))(g, *operands)


train_each = jax.jit(jax.vmap(step(layer)))


def each_alone(sizes, g, x, w, bias, q):
    """Zero rows change no scale, so every group can have one shape."""
    ends = list(itertools.accumulate(sizes, initial=0))

    def padded(rows):
        return np.stack(
            [
                np.pad(rows[a:b], ((0, len(rows) + a - b), (0, 0)))
                for a, b in itertools.pairwise(ends)
            ]
        )

    y, dx, *rest = train_each(padded(g), padded(x), w, bias, q)
    joined = (
        np.concatenate([v[:n] for v, n in zip(np.asarray(each), sizes, strict=True)])
        for each in (y, dx)
    )
    return *joined, *rest


@pytest.mark.parametrize("recipe", [None, "delayed", "block", "nvfp4"])
def test_each_group_is_a_dense_layer(recipe):
    operands = G, X, W, BIAS, sets(recipe)
    got = train(np.array(SIZES), *operands)
    assert_same_up_to_summation(got, each_alone(SIZES, *operands))

    louder = X * np.repeat([1, 1000, 1], SIZES)[:, None].astype(np.float32)
    other = train(np.array(SIZES), G, louder, *operands[2:])
    for a, b, rows in zip(got, other, (np.r_[:5, 138], np.r_[:5, 138], np.r_[0, 2]), strict=False):
        assert_equal(np.asarray(a)[rows], np.asarray(b)[rows])

    spare = np.arange(139)[:, None] >= 20
    found = [
        train(np.array([0, 20, 0]), np.where(spare, v, G), np.where(spare, v, X), *operands[2:])
        for v in np.float32([np.nan, 0])
    ]
    assert_equal(*found)
    y, dx, dw, db = map(np.asarray, found[0][:4])
    assert dw[1].any()
    assert not any(each.any() for each in (y[20:], dx[20:], dw[::2], db[::2]))


def test_delayed_state_is_each_groups_own_and_its_gradient():
    q = sets("delayed")
    for sizes in SIZES, (100, 0, 39), (1, 1, 137):
        want = each_alone(sizes, G, X, W, BIAS, q)
        got = train(np.array(sizes), G, X, W, BIAS, q)
        assert_same_up_to_summation(got[:4], want[:4])
        assert_equal(got[4], want[4])
        q = got[4]
    assert q.x.scale.shape == (E, 1)
    assert len(np.unique(q.kernel.scale)) == E


def test_new_sizes_trace_nothing():
    train(np.array(SIZES), G, X, W, BIAS, sets("delayed"))
    q, sizes = sets("delayed"), np.array([139, 0, 0])
    with jax.no_tracing():
        train(sizes, G, X, W, BIAS, q)


def test_no_rows():
    y, dx, dw, db, _ = train(np.zeros(E, int), G[:0], X[:0], W, BIAS, sets("block"))
    assert (y.shape, dx.shape) == ((0, N), (0, K))
    assert_equal((dw, db), (np.zeros_like(W), np.zeros_like(BIAS)))


def test_scan_checkpoint_and_vmap_share_one_state():
    sizes, xs = jnp.array([SIZES, (60, 70, 9)]), jnp.stack([X, 2 * X])

    def scanned(w, q):
        q, body = te.shared(q), jax.checkpoint(product)
        return jax.lax.map(lambda each: body(*each, w, BIAS, q), (sizes, xs))

    def mapped(w, q):
        return jax.vmap(product, (0, 0, None, None, None))(sizes, xs, w, BIAS, q)

    q = sets("delayed")
    ys, _, dws, _, qs = zip(
        *(train(np.array(n, int), G, x, W, BIAS, q) for n, x in zip(sizes, xs, strict=True)),
        strict=True,
    )
    want = np.stack(ys), sum(dws), jax.tree.map(np.maximum, *qs)
    for function in scanned, mapped:
        assert_same_up_to_summation(jax.jit(step(function))(np.stack([G, G]), W, q), want)


def test_sharded_operands():
    mesh, sizes = make_mesh(AxisType.Explicit, a=2, b=2), np.array([5, 130, 1])
    operands = G[:136], X[:136], W, BIAS, sets("block")
    specs = jax.P("a", "b"), jax.P("a"), jax.P(None, "a", "b"), jax.P(None, "b"), jax.P()
    want = train(np.array([5, 130, 1]), G, X, *operands[2:])
    with jax.set_mesh(mesh):
        got = train(sizes, *put(mesh, operands, specs))
    assert_same_up_to_summation(got, (want[0][:136], want[1][:136], *want[2:]))


def test_shard_map_sums_gradients_and_maxes_state():
    mesh, q = make_mesh(data=2), sets("delayed")
    sizes, xs = np.array([SIZES, (60, 70, 9)]), [X, 2 * X]
    ys, dxs, dws, dbs, qs = zip(
        *(train(n, G, x, W, BIAS, q) for n, x in zip(sizes, xs, strict=True)), strict=True
    )
    specs = jax.P("data"), jax.P("data"), jax.P(), jax.P(), jax.P()
    mapped = jax.shard_map(product, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=False)
    run = jax.jit(step(lambda *operands: mapped(sizes.reshape(-1), *operands)))
    got = run(np.concatenate([G, G]), np.concatenate(xs), W, BIAS, q)
    want = (
        np.concatenate(ys),
        np.concatenate(dxs),
        sum(dws),
        sum(dbs),
        jax.tree.map(np.maximum, *qs),
    )
    assert_same_up_to_summation(got, want)


@pytest.mark.filterwarnings("ignore:only an optimizer")
def test_held_kernels():
    recipe = "block"

    def loss(x, w):
        return (product(SIZES, x, w, None, sets(recipe)) * G).sum()

    held = te.quantize_kernel(W, STEADY[recipe], training=True, stacked_axes=1, emulate=True)
    want = train(np.array(SIZES), G, X, W, BIAS, sets(recipe))[1:3]
    assert_same_up_to_summation(jax.jit(te.grad(loss, (0, 1)))(X, held), want)


def test_the_mlp_is_two_products_around_a_weighted_activation():
    sizes, q = jnp.array([3, 17]), (sets(None), sets("delayed", 2))
    operands = X[:24], (normal(2, K, 2, 16) / 8, normal(2, 16, K)), normal(24), q

    def fused(x, kernels, probs, q):
        return grouped_mlp(x, kernels, sizes, probs, quantizer_sets=q)

    def apart(x, kernels, probs, q):
        gate, up = jnp.split(product(sizes, x, kernels[0].reshape(2, K, 32), None, q[0]), 2, 1)
        return product(sizes, jax.nn.silu(gate) * up * probs[:, None], kernels[1], None, q[1])

    got, want = (jax.jit(step(f))(normal(24, K, seed=1), *operands) for f in (fused, apart))
    assert_same_up_to_summation(got, want)


@pytest.mark.backend
def test_a_policy_keeps_the_codes_by_name():
    q, sizes = (sets("current", 2),) * 2, jnp.array([3, 17])
    kernels, names = (normal(2, K, 2, 16), normal(2, 16, K)), te.SAVED_NAMES

    def mlp(x, kernels):
        return grouped_mlp(x, kernels, sizes, quantizer_sets=q)

    keeping = jax.checkpoint(mlp, policy=jax.checkpoint_policies.save_only_these_names(*names))
    programs = (jax.make_jaxpr(step(f))(X[:24], X[:24], kernels) for f in (mlp, keeping))
    plain, kept = (str(program).count("name=_run") for program in programs)
    assert kept == plain + 1  # Only the table of the groups is made again.


def test_the_results_dtype():
    x = jnp.asarray(X, jnp.bfloat16)
    assert jax.eval_shape(lambda: grouped_dense(x, W, SIZES)).dtype == jnp.bfloat16
    wide = grouped_dense(x[:9], W, [0, 9, 0], preferred_element_type=jnp.float32)
    assert_same_up_to_summation(wide, np.asarray(x[:9], np.float32) @ W[1])


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        ([5, 135, -1], ValueError, "0 or more; got -1 for group 2"),
        (np.array([5, 100, 1]), ValueError, "sum to the input's 139 rows; got 106"),
        ([5, 134], ValueError, "each of 3 groups; got 2"),
        ([5.0, 133, 1], ValueError, "must be integers"),
        (139, TypeError, "array or a list"),
    ],
)
def test_wrong_sizes(sizes, error, message):
    with pytest.raises(error, match=message):
        grouped_dense(X, W, sizes)


def test_other_mistakes():
    for sizes, message in (
        ([5, 135, -1], "0 or more"),
        ([5, 135, 1], "got 141"),
        ([0.5] * 3, "integer"),
    ):
        with pytest.raises(ValueError, match=message):
            grouped_dense(X, W, jnp.array(sizes))
    with pytest.raises(ValueError, match=r"create_set\(n_groups=3\)"):
        grouped_dense(X, W, SIZES, quantizer_set=quantizers("delayed"))
    with pytest.raises(ValueError, match=r"create_set\(n_groups=None\)"):
        dense(X, W[0], quantizer_set=sets("delayed"))
    with pytest.raises(ValueError, match="bias must have shape"):
        grouped_dense(X, W, SIZES, bias=BIAS[0])
    with pytest.raises(UnsupportedError, match="contracting_dims"):
        grouped_dense(X, W, SIZES, ((1,), (2,)))
    with pytest.raises(UnsupportedError, match="group_offset"):
        grouped_dense(X, W, SIZES, group_offset=np.zeros(1))
    kernels = np.zeros((E, K, 2, 8), np.float32), np.zeros((E, 8, K), np.float32)
    with pytest.raises(ValueError, match=r"kernels must be \[E, 64, 1, F\]"):
        grouped_mlp(X, kernels, SIZES, activation_type=("gelu",))


def test_rows_that_are_left_over_do_not_seed_random_rounding():
    seed, x = jax.jit(lambda x: _experts._seed(x, np.int32([2, -1, 3]), None)), normal(8, 4)
    spoiled = [seed(np.where(np.arange(8)[:, None] < used, x, np.nan)) for used in (5, 4)]
    assert [bool((each == seed(x)).all()) for each in spoiled] == [True, False]
