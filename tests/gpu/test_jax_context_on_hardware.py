"""Context parallelism's blocks on cuDNN. On one GPU, `vmap` stands for four devices."""

import numpy as np
import pytest

from attention_oracle import Case, assert_matches

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a GPU build of JAX")

WHOLE = Case(queries=(256, 256), sizes=(64, 64))
CASES = {
    "causal": WHOLE,
    "no mask": WHOLE._replace(mask="no_mask", keys=(128, 128), sizes=(96, 64)),
    "window": WHOLE._replace(window=(70, 0), softmax="learnable"),
    "padding": WHOLE._replace(mask="padding_causal", queries=(256, 0, 77)),
}


@pytest.mark.filterwarnings("ignore::narrowcast_backends.dispatch.FallbackWarning")
@pytest.mark.parametrize("order", ["", "balanced"])
@pytest.mark.parametrize(
    ("how", "strategy"), [("mapped", "ring"), ("auto", "ring"), ("auto", "all_gather")]
)
@pytest.mark.parametrize("name", CASES)
def test_matches_the_oracle(name, how, order, strategy):
    from jax_context_support import run
    from narrowcast import capabilities
    from narrowcast.jax.attention import last_choice

    size = 4 if how == "mapped" or jax.device_count() >= 4 else 2
    if how == "auto" and jax.device_count() < size:
        pytest.skip("needs two GPUs")
    results, _ = run(CASES[name], how, order, strategy, dtype=np.float16, c=size)
    assert_matches(CASES[name], *results, 2**-8)
    assert last_choice().kernel == ("cudnn" if capabilities().arch.startswith("sm") else "chunked")
