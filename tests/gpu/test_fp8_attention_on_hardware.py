"""FP8 attention's kernel, and the frameworks' backward passes given its log-sum-exp."""

import numpy as np
import pytest

import fp8_attention_oracle
from attention_oracle import Case, expected
from fp8_attention_oracle import DPA, LIMITS, MHA
from narrowcast_backends import dispatch
from narrowcast_backends.attention import last_choice
from oracle import error

pytestmark = pytest.mark.skipif(
    dispatch.current().backend is None or dispatch.current().interpreted, reason="needs a GPU"
)
CAUSAL = Case(queries=(700, 700), window=(-1, 0), sizes=(128, 128))


def run(framework_name, case, recipe):
    if framework_name == "jax":
        import jax_attention_support
        import narrowcast.jax as te

        with te.autocast(True, recipe, emulate=True):
            return jax_attention_support.run(case, dtype=np.float16)
    import torch

    import torch_attention_support
    from torch_support import quantized

    with quantized(recipe):
        return torch_attention_support.run(case, "sbhd", dtype=torch.float16)


@pytest.mark.filterwarnings("ignore:FP8 attention's backward pass")  # JAX has no cuDNN on ROCm.
@pytest.mark.parametrize(
    ("case", "recipe"),
    [
        (CAUSAL, DPA),
        (CAUSAL._replace(window=(300, 0), sizes=(64, 64)), MHA),
        (Case("no_mask", (299,), (4099,), sizes=(80, 80)), DPA),
    ],
    ids=["causal", "window", "long and odd"],
)
def test_against_the_oracles(framework_name, case, recipe):
    out, _, grads = run(framework_name, case, recipe)
    assert last_choice().kernel == "fp8"
    operands = (x.astype(np.float16).astype(np.float32) for x in case.arrays()[0][:3])
    want, _ = fp8_attention_oracle.attend(*operands, case.sizes[0] ** -0.5, *case.window)
    assert error(out, want) < 8e-3
    assert max(map(error, grads[:3], expected(case)[2])) < LIMITS[1]
