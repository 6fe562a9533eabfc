"""FP8 attention's forward pass against the oracle, on this run's backend."""

import numpy as np
import pytest

import fp8_attention_oracle
import narrowcast as nc
from fp8_attention_oracle import DPA
from narrowcast_core.attention import fp8
from narrowcast_core.attention.call import Call
from narrowcast_core.plan import Setting
from oracle import error
from support import normal

pytestmark = pytest.mark.backend


def run(framework, operands, *band):
    (h, d), (g, e) = operands[0].shape[2:], operands[2].shape[2:]
    element, _ = fp8.request(Setting.of(DPA, True), nc.capabilities())
    call = Call("float32", h, g, d, e, 0.3, *band, fp8=element)
    arrays = [framework.move(framework.array(x, "float32")) for x in operands]
    out, saved = fp8.forward(framework.HOST, call, arrays, True)
    return framework.numpy(out), framework.numpy(saved[6])


@pytest.mark.parametrize(
    ("s", "t", "band"),
    [(300, 300, (-1, 0, False)), (140, 530, (300, 20, True)), (260, 100, (-1, 0, True))],
    ids=["causal", "window", "blind queries"],
)
def test_it_is_the_oracles(framework, framework_name, s, t, band):
    if framework_name == "jax" and s != 140:
        pytest.skip("XLA compiles for each case")
    q, k, v = normal(1, s, 2, 24), normal(1, t, 1, 24, seed=1), normal(1, t, 1, 20)
    k[:, 128:] *= 3  # Every block has another scale, and one has no values.
    v[:, 128:256], v[:, 256:] = 0, v[:, 256:] * 1000
    out, lse = run(framework, (q, k, v), *band)
    want, want_lse = fp8_attention_oracle.attend(q, k, v, 0.3, *band)
    for rows in np.s_[:, :200], np.s_[:, -40:]:
        assert error(out[rows], want[rows]) < 4e-3  # A few weights round the other way.
    assert not out[want == 0].any()
    np.testing.assert_allclose(lse, want_lse, atol=1e-2)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_what_is_not_finite_stays_so(framework, bad):
    q, k, v = (normal(3, 5, 1, 16, seed=i) for i in range(3))
    q[0, 2, 0, 1] = k[1, 2, 0, 1] = v[2, 2, 0, 1] = bad
    spoilt = np.isnan(run(framework, (q, k, v), -1, 0)[0][:, :, 0, 1])
    assert spoilt[:2].tolist() == [[0, 0, 1, 0, 0], [0, 0, 1, 1, 1]]
    assert spoilt[2, 2:].all()
