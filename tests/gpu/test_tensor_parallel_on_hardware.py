"""Tensor and sequence parallelism over NCCL, in a group of one."""

import pytest

from narrowcast_backends import dispatch
from support import STEADY

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(
    dispatch.current().backend is None or not torch.cuda.is_available(), reason="needs a GPU"
)


def a_group_of_one():
    import narrowcast.torch as te
    from support import RECIPES
    from torch_parallel_support import assert_near, gradients, pair
    from torch_support import randn

    x, g = (randn(128, 4, 256, seed=seed).bfloat16() for seed in range(2))
    for sequence, overlap in (False, False), (True, False), (True, True):
        parallel = {"set_parallel_mode": True, "sequence_parallel": sequence}
        parallel |= {"ub_overlap_ag": overlap, "ub_overlap_rs": overlap}
        for name, recipe in (RECIPES | {"none": None}).items():
            models = pair(te.LayerNormMLP, 256, 512, parallel=parallel, params_dtype=x.dtype)
            want, got = (gradients(model, recipe, x, g) for model in models)
            # Another algorithm may round a product to the next bf16, which can flip a code.
            for key, value in want.items():
                assert_near(got[key].float(), value.float(), (name, parallel, key), 2**-6)

    tracker = te.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", 1)
    parallel |= {"get_rng_state_tracker": lambda: tracker, "ub_tp_comm_overlap": True}
    layer = pair(te.TransformerLayer, 256, 512, 4, parallel=parallel, params_dtype=x.dtype)[1]
    first = gradients(layer, "current", x, g)
    if x.is_cuda:
        torch.cuda.set_sync_debug_mode("error")
    second = gradients(layer, "current", x, g)
    if x.is_cuda:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first["y"], second["y"])


def test_a_group_of_one_matches_no_group_and_never_waits_for_the_gpu():
    from ranks import run

    run(1, a_group_of_one, gpu=True, timeout=900)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        ("converted_layers", [[None, *STEADY]]),
        ("transformer_layers", []),
        ("two_axes", ["delayed"]),
        ("two_axes", ["block"]),
    ],
)
def test_dtensors_on_a_mesh_of_one_match_plain_tensors(function, arguments):
    from ranks import run
    from torch_frontend import test_dtensor

    run(1, getattr(test_dtensor, function), *arguments, gpu=True, timeout=900)
