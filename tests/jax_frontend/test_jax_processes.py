"""Two real processes compare their recipes. Each runs this file, and prints what befell it."""

import functools
import json
import os
import re
import socket
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest
from jax._src import distributed
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import _jax

import narrowcast.jax as te
from narrowcast.jax._readable import read
from narrowcast.jax.dense import dense
from narrowcast.jax.quantize import QuantizerFactory
from narrowcast.jax.rope import apply_rotary_pos_emb
from narrowcast.recipe import DelayedScaling, Float8CurrentScaling, Float8RowScaling
from narrowcast_core import agreement

CURRENT, ROW, ONES = Float8CurrentScaling(), Float8RowScaling(), np.ones((16, 16), np.float32)
SHORT, FOR_EVER = 0.2, 600


def product(x):
    return dense(x, ONES, quantizer_set=QuantizerFactory.create_set()).sum()


def outcome(recipe, function, *arguments):
    with warnings.catch_warnings(), te.autocast(bool(recipe), recipe, emulate=True):
        warnings.filterwarnings("error", "rank . is about to run")
        try:
            result = function(*arguments)
        except (ValueError, UserWarning) as error:
            return f"{type(error).__name__}: {error}"
    return round(float(result)) if isinstance(result, jax.Array) else "traced"


def scenes(rank):
    """Where nothing may wait, the patience is so long that the test would time out."""
    mesh, store = Mesh(jax.devices(), "data"), distributed.global_state.client
    x = jax.make_array_from_callback(ONES.shape, NamedSharding(mesh, P("data")), ONES.__getitem__)

    def in_turn(name, *turns):
        """Rank 0's turn, and only then rank 1's."""
        if rank:
            store.blocking_key_value_get(name, 60_000)
        result = turns[rank]()
        if not rank:
            store.key_value_set(name, "done")
        return result

    whole = jax.make_array_from_callback((2,), NamedSharding(mesh, P()), np.arange(2).__getitem__)
    yield "read", [read(x), read(whole).tolist()]
    turned = apply_rotary_pos_emb(x.reshape(16, 1, 8, 2), np.full((1, 2), np.pi / 2, np.float32))
    yield "rope", np.round(turned.addressable_data(0)[0, 0, 0]).tolist()

    agreement.PATIENCE = FOR_EVER
    step = jax.jit(lambda x: product(x))
    yield "own devices", outcome((None, ROW)[rank], step, ONES)
    yield "shapes alone", rank or outcome(ROW, jax.eval_shape, step, x)
    yield "same", outcome(CURRENT, step, x)
    rule = DelayedScaling(amax_compute_algo=lambda history: history.max(0))
    yield "own function", outcome(rule, step.trace, x)

    agreement.PATIENCE = SHORT

    def stop(x):
        """So that a rank which is let through starts no collective."""
        raise ValueError(f"went on with {product(x).shape}")

    stopping = jax.jit(stop)
    turns = (functools.partial(outcome, recipe, stopping, x) for recipe in (CURRENT, None))
    yield "late", in_turn("late", *turns)

    @jax.jit
    def train(x):
        return product(x)

    agreement.PATIENCE = 10 * SHORT
    store.wait_at_barrier("train", 60_000)
    yield "different", outcome(DelayedScaling(margin=rank), train, x)
    yield "mended", outcome(None, train, x)

    agreement.PATIENCE = SHORT
    yield "one changes", in_turn("end", lambda: outcome(DelayedScaling(), step, x), lambda: None)

    @jax.jit
    def mixed(x):
        y = step(x)
        with te.autocast(False):
            return y + product(x)

    # Rank 0 never again traces the first product, and so begins with another recipe than rank 1.
    yield "lowered alone", rank or outcome(ROW, step.trace, x)
    store.wait_at_barrier("mixed", 60_000)
    yield "cached", outcome(ROW, mixed, x)


@pytest.fixture(scope="module")
def seen():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, address, rank], stdout=subprocess.PIPE, env=env)
        for rank in "01"
    ]
    try:
        texts = [process.communicate(timeout=120)[0].decode() for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert [process.wait() for process in ranks] == [0, 0]
    first, second = (json.loads(text.splitlines()[-1]) for text in texts)
    return {name: [first[name], second[name]] for name in first}


def test_ranks_that_agree_train_together(seen):
    assert seen["same"] == seen["mended"] == [16**3] * 2
    assert seen["own function"] == ["traced"] * 2


def test_a_rank_may_trace_alone_and_then_be_served_from_its_cache(seen):
    assert seen["own devices"] == [16**3] * 2
    assert seen["shapes alone"][0] == seen["lowered alone"][0] == "traced"
    assert seen["cached"] == [2 * 16**3] * 2


def test_an_argument_is_read_only_where_this_process_holds_all_of_it(seen):
    assert seen["read"] == [[None, [0, 1]]] * 2


def test_rope_outside_jit_on_an_array_that_spans_processes(seen):
    assert seen["rope"] == [[-1, 1]] * 2


def test_ranks_that_disagree_both_raise(seen):
    assert seen["different"][0] == seen["different"][1]
    assert re.match(
        r"ValueError: .*train .* needs the same recipe on every rank of its mesh; got "
        r"DelayedScaling \(\w+\) on rank 0; DelayedScaling \(\w+\) on rank 1",
        seen["different"][0],
    )


def test_a_late_rank_finds_the_others_recipe(seen):
    assert "went on" in seen["late"][0]
    assert re.search(
        r"CurrentScaling \(\w+\) on rank 0; no quantization on rank 1", seen["late"][1]
    )


def test_a_rank_that_changes_its_recipe_alone_is_warned(seen):
    assert re.match(r"UserWarning: rank 0 .* which rank 1 did not", seen["one changes"][0])


if __name__ == "__main__":
    coordinator, own = sys.argv[1], int(sys.argv[2])
    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    jax.distributed.initialize(
        coordinator,
        2,
        own,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )
    print(json.dumps(dict(scenes(own))))
