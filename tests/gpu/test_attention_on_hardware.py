"""Each attention kernel against the oracle, and what only a real GPU can show of it."""

import functools

import numpy as np
import pytest

from attention_oracle import Case, assert_matches
from narrowcast_backends import dispatch
from narrowcast_backends.attention import last_choice

pytestmark = pytest.mark.skipif(
    dispatch.current().backend is None or dispatch.current().interpreted, reason="needs a GPU"
)

HALF = 2**-6
"""Of an array's largest value: float16 operands and weights, summed over hundreds of keys."""
RAGGED, OTHER = (300, 0, 140), (200, 70, 390)
WHOLE = Case(queries=(300, 300), sizes=(64, 64))
PADDED = WHOLE._replace(mask="padding_causal", queries=RAGGED)
CASES = {
    # The case, and its kernels on NVIDIA: in PyTorch, and in JAX.
    "causal": (WHOLE, "sdpa", "cudnn"),
    "odd": (WHOLE._replace(mask="no_mask", queries=(299, 299)), "sdpa", "cudnn"),
    "window": (WHOLE._replace(window=(150, 0)), "varlen", "cudnn"),
    "both sides": (WHOLE._replace(mask="no_mask", window=(9, 140)), "varlen", "chunked"),
    "sinks": (PADDED._replace(softmax="learnable"), "varlen", "chunked"),
    "padding": (PADDED._replace(sizes=(96, 64)), "varlen", "cudnn"),
    "no keys": (PADDED._replace(mask="padding", keys=(200, 70, 0)), "varlen", "cudnn"),
    "bottom right": (
        PADDED._replace(mask="padding_causal_bottom_right", keys=OTHER, softmax="off-by-one"),
        *("varlen", "chunked"),
    ),
    "top left": (PADDED._replace(keys=OTHER), "flex", "cudnn"),
    "alibi": (
        PADDED._replace(bias="alibi", softmax="learnable", max_logit=True),
        "flex",
        "chunked",
    ),
    "arbitrary": (WHOLE._replace(mask="arbitrary"), "sdpa_expanded", "cudnn"),
    "bias": (WHOLE._replace(bias="post_scale_bias"), "sdpa_expanded", "cudnn"),
}
LINEAR = ["causal", "window", "both sides", "sinks", "padding"]
may_fall_back = pytest.mark.filterwarnings("ignore::narrowcast_backends.dispatch.FallbackWarning")


def assert_ran_on(kernel):
    assert last_choice().kernel == kernel or dispatch.current().name != "cuda", last_choice()


@pytest.fixture
def on_torch():
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU build of PyTorch")
    return pytest.importorskip("torch_attention_support")


@pytest.fixture
def on_jax():
    if pytest.importorskip("jax").default_backend() == "cpu":
        pytest.skip("needs a GPU build of JAX")
    return pytest.importorskip("jax_attention_support")


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", CASES)
def test_torch_kernels(on_torch, name, compiled):
    (case, kernel, _), torch = CASES[name], on_torch.torch
    torch.compiler.reset()
    wrap = torch.compile(fullgraph=True, disable=not compiled)
    for layout, gap in ("sbhd", 0), *[("thd", 0), ("thd", 3)] * ("padding" in case.mask):
        assert_matches(case, *on_torch.run(case, layout, gap, torch.float16, wrap), HALF)
        assert_ran_on(kernel)


def torch_step(on_torch, case, size, layout="bshd", **options):
    """Makes a function that runs forward and backward on one sequence."""
    torch = on_torch.torch
    layer = on_torch.layer_for(case, layout, **options)
    rows = (size,) if layout == "thd" else (1, size)
    inputs = [
        torch.randn(*rows, h, d, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        for h, d in zip((6, 2, 2), (case.sizes[0], *case.sizes), strict=True)
    ]
    bounds = on_torch.tensor([0, size - 5], torch.int32)

    def step():
        torch.manual_seed(0)
        out = layer(*inputs, cu_seqlens_q=bounds)
        return torch.autograd.grad(out.square().sum(), inputs)

    return step


@pytest.mark.parametrize("name", [*LINEAR, "packed"])
def test_torch_memory_is_linear(on_torch, name):
    cuda = on_torch.torch.cuda
    case, layout = (PADDED, "thd") if name == "packed" else (CASES[name][0], "bshd")

    def peak(size):
        step = torch_step(on_torch, case, size, layout)
        step()
        cuda.reset_peak_memory_stats()
        before = cuda.memory_allocated()
        step()
        return cuda.max_memory_allocated() - before

    assert peak(32768) < 5 * peak(8192)


@may_fall_back
@pytest.mark.parametrize("name", LINEAR)
def test_torch_repeats_itself_without_waiting(on_torch, name, monkeypatch):
    torch = on_torch.torch
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    step = torch_step(on_torch, CASES[name][0], 4096, attention_dropout=0.1)
    try:
        torch.use_deterministic_algorithms(True)
        torch.testing.assert_close(step(), step(), rtol=0, atol=0)
        torch.use_deterministic_algorithms(False)
        torch.cuda.set_sync_debug_mode("error")
        step()
    finally:
        torch.use_deterministic_algorithms(False)
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "paging", [{}, {"is_paged": True, "page_size": 16}], ids=["plain", "paged"]
)
def test_torch_decodes(on_torch, paging):
    torch, layer = on_torch.torch, on_torch.layer_for(WHOLE, "bshd")
    inputs = [on_torch.tensor(x, torch.float16) for x in WHOLE.arrays()[0][:3]]
    full, cache = layer(*inputs), on_torch.te.InferenceParams(2, 320, **paging)
    with torch.no_grad():
        cache.pre_step({0: 290, 1: 100})
        out = layer(*inputs, inference_params=cache)
        torch.testing.assert_close(out[1, :100], full[1, :100], rtol=0, atol=HALF)
        for i in range(3):
            cache.pre_step({1: 1, 0: 1})
            new = [1, 0], [100 + i, 290 + i]
            out = layer(*(x[new][:, None] for x in inputs), inference_params=cache)
            torch.testing.assert_close(out[:, 0], full[new], rtol=0, atol=HALF)
    assert_ran_on("varlen")


@may_fall_back
@pytest.mark.parametrize("name", CASES)
def test_jax_kernels(on_jax, name):
    case, _, kernel = CASES[name]
    assert_matches(case, *on_jax.run(case, dtype=np.float16), HALF)
    assert_ran_on(kernel)


@may_fall_back
@pytest.mark.parametrize("name", [*LINEAR, "packed"])
def test_jax_memory_is_linear(on_jax, name):
    jax, describe = on_jax.jax, on_jax.SequenceDescriptor
    case = PADDED if name == "packed" else CASES[name][0]

    def temporary(size):
        given = describe.from_seqlens(np.array([size - 5]))
        if name == "packed":
            given = describe.from_segment_ids_and_pos(np.arange(size)[None] // 1000 + 1)
        attend = functools.partial(on_jax.function(case), bias=None, sinks=np.zeros(6, np.float32))
        step = jax.grad(lambda q, k, given: attend(q, k, k, descriptor=given)[0].sum(), (0, 1))
        q, k = (jax.ShapeDtypeStruct((1, size, h, 64), "bfloat16") for h in (6, 2))
        return jax.jit(step).lower(q, k, given).compile().memory_analysis().temp_size_in_bytes

    assert temporary(32768) < 5 * temporary(8192)
