"""Export, loading and the refit, on a real GPU."""

import pytest

from narrowcast_backends import dispatch

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.skipif(
        dispatch.current().backend is None or not torch.cuda.is_available(), reason="needs a GPU"
    ),
    pytest.mark.filterwarnings("ignore::narrowcast.torch.export.ExportWarning"),
]


@pytest.mark.parametrize("name", ["block", "current", "row", "mxfp8", "nvfp4"])
def test_the_gpu_writes_what_the_cpu_would(name, tmp_path):
    from export_formats import TOKENS, build, same_bytes, tensors_in, weights_in
    from narrowcast.torch import export

    model = build(width=192, inner=576, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "source")
    out = export.quantize_checkpoint(tmp_path / "source", tmp_path / "out", name).out
    same_bytes(tensors_in(out), dict(export.named_tensors(model, name)))
    loaded = export.from_pretrained(out, emulate=True)
    for layer, want in weights_in(out).items():
        weight = loaded.get_submodule(layer).weight
        torch.testing.assert_close(weight.float().cpu(), want, rtol=2e-7, atol=0)
    assert loaded(TOKENS.cuda()).logits.isfinite().all()


@pytest.mark.parametrize("name", ["delayed", "block", "nvfp4"])
@pytest.mark.parametrize("stored", [False, True])
def test_a_refit_never_waits_for_the_gpu(name, stored):
    import narrowcast.torch as te
    from export_formats import build, same_bytes
    from support import STEADY

    model = te.convert(build().cuda(), STEADY[name], emulate=True, quantize_weights=stored)
    first = dict(te.export.named_tensors(model))  # Compiles the kernels.
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = dict(te.export.named_tensors(model))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.is_cuda for tensor in second.values())
    same_bytes(second, first)


@pytest.mark.parametrize("name", ["delayed", "block"])
def test_converted_experts_train_and_refit_without_waiting(name):
    import narrowcast.torch as te
    from export_formats import build, same_bytes
    from support import STEADY
    from torch_support import error

    model = build("mixtral", dtype=torch.bfloat16, num_local_experts=8).cuda()
    experts = model.model.layers[0].mlp.experts
    x = torch.randn(515, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    probs, index = torch.rand(len(x), 8, device="cuda").topk(2)
    want = experts(x, index, probs)
    te.convert(model, STEADY[name], emulate=True)

    def step():
        (y := experts(x, index, probs)).sum().backward()
        return y, dict(te.export.named_tensors(model))

    step()  # Compiles the kernels, and fits delayed scales.
    _, first = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        y, second = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert error(y, want) < 0.12
    same_bytes(second, first)
