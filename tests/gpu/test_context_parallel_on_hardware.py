"""Context parallelism on the real kernels: over NCCL alone, and on two ranks that share the GPU."""

import pytest

torch = pytest.importorskip("torch")

import narrowcast.torch as te  # noqa: E402
from attention_oracle import Case  # noqa: E402
from ranks import run  # noqa: E402
from torch_context_support import check, check_dropout, group_for  # noqa: E402

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

HALF = 2**-6
"""Of an array's largest value: float16 operands and weights, summed over hundreds of keys."""
WHOLE = Case(queries=(600, 600), sizes=(64, 64))
PACKED = WHOLE._replace(mask="padding_causal", queries=(600, 0, 141, 1), softmax="learnable")
CASES = [
    (WHOLE, "sbhd"),
    (WHOLE._replace(mask="no_mask", sizes=(96, 64)), "bshd"),
    (PACKED, "thd"),
    (PACKED, "bshd"),
    (PACKED._replace(mask="padding", keys=(200, 70, 0, 1)), "thd"),
]
WINDOWS = [
    (PACKED._replace(window=(200, 0)), "thd"),
    (WHOLE._replace(mask="no_mask", window=(9, 140)), "bshd"),
]


def _kernels(kind, backend):
    """Falling back to the plain form would be an error here."""
    for case, layout in CASES + WINDOWS * ("p2p" not in kind):
        check(case, kind, layout, torch.float16, HALF, via=backend)
    check(PACKED, kind, "thd", torch.float16, HALF, torch.compile(fullgraph=True), backend)
    options = {"attention_dropout": 0.5, "attn_mask_type": "no_mask", "cp_comm_type": kind}
    layer = te.DotProductAttention(2, 16, cp_group=group_for(kind, backend), **options)
    assert not torch.equal(*(check_dropout(layer, torch.float16) for _ in range(2)))


@pytest.mark.parametrize("kind", ["p2p", "all_gather", "a2a", "a2a+p2p"])
def test_one_rank_over_nccl(kind):
    run(1, _kernels, kind, None, gpu=True, timeout=400)


@pytest.mark.parametrize("kind", ["p2p", "all_gather", "a2a"])
def test_two_ranks_over_gloo(kind):
    run(2, _kernels, kind, "gloo", gpu=True, timeout=400)


def _without_waiting(kind):
    options = {"qkv_format": "thd", "attn_mask_type": "padding_causal", "cp_comm_type": kind}
    layer = te.DotProductAttention(4, 64, None, 0.1, cp_group=group_for(kind), **options)
    x = torch.randn(256, 4, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    bounds, starts = torch.tensor([[0, 99, 250], [0, 100, 256]], dtype=torch.int32, device="cuda")
    for mode in "default", "error":
        torch.cuda.set_sync_debug_mode(mode)
        layer(x, x, x, cu_seqlens_q=bounds, cu_seqlens_q_padded=starts).sum().backward()


@pytest.mark.parametrize("kind", ["all_gather", "a2a"])
def test_the_host_never_waits(kind):
    run(1, _without_waiting, kind, gpu=True)
