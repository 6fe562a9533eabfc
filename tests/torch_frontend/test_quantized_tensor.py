"""The tensor subclass and its quantizers, against plain tensors that hold the same values."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import narrowcast as nc
import narrowcast.torch as te
from narrowcast.torch.tensor import RoundedUpdateWarning
from narrowcast.torch.tensor.utils import quantize_master_weights, replace_raw_data
from torch_support import DEVICE, assert_equal, error, randn

E4M3, E5M2 = te.DType.kFloat8E4M3, te.DType.kFloat8E5M2
FNUZ = "fnuz" * nc.capabilities()._fnuz
KINDS = {
    "current": (
        te.Float8CurrentScalingQuantizer(E5M2, DEVICE),
        te.Float8Tensor,
        nc.Cast(f"e5m2{FNUZ}"),
    ),
    "row": (
        te.Quantizer(nc.Cast("e4m3", (1, 0))),
        te.QuantizedTensor,
        nc.Cast(f"e4m3{FNUZ}", (1, 0)),
    ),
    "block1": (
        te.Float8BlockQuantizer(E4M3, rowwise=True, columnwise=True, block_scaling_dim=1),
        te.Float8BlockwiseQTensor,
        nc.Cast(f"e4m3{FNUZ}", (1, 128), "pow2"),
    ),
    "block2": (
        te.Float8BlockQuantizer(E4M3, rowwise=True, columnwise=True, force_pow_2_scales=False),
        te.Float8BlockwiseQTensor,
        nc.Cast(f"e4m3{FNUZ}", (128, 128)),
    ),
    "mxfp8": (te.MXFP8Quantizer(E4M3), te.MXFP8Tensor, nc.Cast("e4m3", (1, 32), "mx_round_up")),
    "nvfp4": (
        te.NVFP4Quantizer(with_2d_quantization=True),
        te.NVFP4Tensor,
        nc.Cast("e2m1", (16, 16), "nvfp4"),
    ),
}
VIEWS = [
    lambda t: t.view(-1),
    lambda t: t.view(2, 20, 150),
    lambda t: t.reshape(300, 20),
    lambda t: t.t(),
    lambda t: t.T.contiguous(),
    lambda t: t.t().t(),
    lambda t: t.t()[3:9],
    lambda t: t[16:37],
    lambda t: t[3:37],
    lambda t: t[:, 5:77:2],
    lambda t: t[7],
    lambda t: t[7, 9],
    lambda t: t[:0],
    lambda t: t[None].expand(3, -1, -1),
    lambda t: t.chunk(3)[2],
    lambda t: t.split(100, 1)[1].clone(),
    lambda t: t[32:].clone(),
    lambda t: t[[3, 1]],
    lambda t: t.detach().data,
]


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture
def q(kind):
    return kind[0](randn(40, 150))


def test_a_quantizer_gives_the_codes_of_its_cast(kind):
    quantizer, named, cast = kind
    x = randn(2, 20, 150).bfloat16()
    q, want = quantizer(x), nc.quantize(x, cast)
    assert (type(q), q.shape, q.dtype, q.cast) == (named, x.shape, x.dtype, cast)
    assert_equal([q.codes(), q.scales()], [want.codes(), want.scales()])
    assert_equal([q.float(), q.bfloat16()], [want.dequantize(torch.float32), want.dequantize()])
    assert_equal(te.QuantizedTensor(want).dequantize(dtype=torch.half), q.half())
    assert repr(q).startswith(named.__name__)
    assert cast.format in repr(q.to("meta"))


def test_views_read_what_a_plain_tensor_would(q):
    for view in VIEWS:
        got, want = view(q), view(q.dequantize())
        assert got.stride() == want.stride() or not want.numel()
        assert_equal(got + 0, want)
        assert got.tolist() == want.tolist()
    with torch.inference_mode():
        assert f"{q[7, 9]:.3f}" == f"{q.dequantize()[7, 9]:.3f}"
    assert_equal(q.t().codes(), q.codes().T)
    with pytest.raises(ValueError, match="no codes of its own"):
        q[:, 3:].codes()
    with pytest.raises(ValueError, match="another dtype"):
        q.view(torch.int32)
    with pytest.raises(ValueError, match="in place"):
        q.t_()


def test_inference_mode_reads_the_same():
    q = KINDS["mxfp8"][0](randn(40, 150))
    copies = [
        lambda t: t.t().reshape(-1),
        lambda t: t[:, 3:9].flatten(),
        lambda t: t.to(torch.half),
        lambda t: t.to("cpu", copy=True),
    ]
    with torch.inference_mode():
        for x in q, q.clone():
            for view in VIEWS + copies:
                assert_equal(view(x) + 0, view(x.dequantize()))


def test_what_would_lose_the_values_is_refused():
    q = KINDS["mxfp8"][0](randn(4, 32))
    with pytest.raises(ValueError, match="init_method"):
        q.erfinv_()
    with pytest.raises(BufferError, match="dequantize"):
        torch.from_dlpack(q)


def test_a_broadcast_is_received(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist, quantizer = torch.distributed, KINDS["mxfp8"][0]
    store, tensors = dist.HashStore(), [quantizer(randn(4, 32, seed=i).cpu()) for i in range(2)]
    want = tensors[0].dequantize()

    def rank(i):
        group = dist.ProcessGroup(store, i, 2)
        kind = dist.ProcessGroup.BackendType.GLOO
        group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, i, 2))
        group.broadcast([tensors[i]]).wait()
        return group

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(rank, range(2)))
    assert_equal([q.dequantize() for q in tensors], [want, want])


def test_writes_through_a_view_reach_the_tensor(kind, q):
    want, earlier, new = q.dequantize(), q.t(), randn(5, 150, seed=3)
    for target in q, want:
        target.data[4:9] = new
    assert_equal(earlier + 0, kind[0](want).dequantize().T)
    want = q.dequantize()
    for target in q, want:
        target[:, ::2].zero_()
    assert_equal(q + 0, kind[0](want).dequantize())


def test_copying_in_quantizes_and_keeps_the_memory(kind, q):
    x, address = randn(40, 150, seed=4), q._codes.data_ptr()
    assert_equal(q.copy_(x).codes(), kind[0](x).codes())
    assert_equal(torch.empty_like(x).copy_(q), q.dequantize())
    assert_equal(q.quantize_(2 * x).scales(), kind[0](2 * x).scales())
    assert_equal(kind[0].quantize(x, out=q).scales(), kind[0](x).scales())
    assert q._codes.data_ptr() == address
    blank = kind[0].make_empty((40, 150), device=DEVICE)
    assert not blank.dequantize().any()
    assert_equal(blank.copy_(q).codes(), q.codes())
    q.data = x[:8]
    assert_equal(q.codes(), kind[0](x[:8]).codes())


def saved(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_is_whole_and_its_own(q, duplicate):
    parameter = torch.nn.Parameter(q)
    parameter.tag = "kept"
    other = duplicate(parameter)
    assert isinstance(other, torch.nn.Parameter)
    assert (type(other), other.requires_grad, other.tag) == (type(q), True, "kept")
    assert_equal(*([a.float() for a in t._arrays() if a is not None] for t in (other, q)))
    assert_equal(duplicate(q[3:9, 2:]) + 0, q.dequantize()[3:9, 2:])
    other.data.zero_()
    assert q.dequantize().any()


def test_another_dtype_and_new_tensors_are_plain(q):
    for made in q.to(torch.float64), torch.zeros_like(q), torch.empty_like(q), q.new_ones(3), q * 2:
        assert type(made) is torch.Tensor
    assert torch.zeros_like(q).stride() == (150, 1)
    assert type(q.to(DEVICE, copy=True)) is type(q.clone()) is type(q)
    assert_equal(q.to(torch.float64), q.dequantize().double())


def test_gradients_pass_straight_through(kind):
    x, g = randn(6, 150, grad=True), randn(150, 6, seed=1)
    q = kind[0](x)
    (q.t() * g + q.dequantize().T).sum().backward()
    assert_equal(x.grad, g.T + 1)


def test_non_finite_values_stay_so(kind):
    x = randn(4, 150)
    x[1, 2] = torch.inf
    assert kind[0](x)[1, 2].isnan()


def test_an_update_in_place_warns_with_the_way_out(q):
    want = q.dequantize() + 4
    with pytest.warns(RoundedUpdateWarning, match="master_weights=True"):
        q += 4
    assert isinstance(q, te.QuantizedTensor)
    assert error(q, want) < 0.12


def test_the_callers_scale_is_used_and_the_amax_written():
    x, scale, amax = randn(8, 24), torch.full([1], 8.0, device=DEVICE), torch.zeros(1).to(DEVICE)
    q = te.Float8Quantizer(scale, amax, E4M3)(x)
    assert_equal(q._data, (x * 8).to(getattr(torch, q.cast.element.dtype)).view(torch.uint8))
    assert_equal([q._scale_inv, amax], [1 / scale, x.abs().amax()[None]])
    assert q._fp8_dtype is E4M3
    assert_equal(q._columnwise_data, q._data.T)
    scale.fill_(2.0)
    torch.nn.Parameter(q).data.copy_(3 * x)
    assert_equal([q._scale_inv, amax], [1 / scale, (3 * x).abs().amax()[None]])
    assert_equal(saved(q).codes(), q.codes())


def test_each_copy_comes_from_the_original_and_can_be_dropped():
    x, quantizer = randn(64, 96), te.MXFP8Quantizer(E4M3)
    down = nc.quantize(x, nc.Cast("e4m3", (32, 1), "mx_round_up"))
    q = quantizer(x)
    assert_equal([q._rowwise_data, q._columnwise_data], [q.codes(), down.codes()])
    assert_equal(torch.exp2(q._columnwise_scale_inv - 127.0), down.scales())
    q.update_usage(rowwise_usage=False)
    assert q._rowwise_data is None
    assert_equal(q.dequantize(), down.dequantize())
    with pytest.raises(ValueError, match="lacks that copy"):
        q.update_usage(rowwise_usage=True)
    (forward := quantizer.copy()).set_usage(columnwise=False)
    assert forward(x)._columnwise_data is None
    assert quantizer.columnwise_usage


def test_master_weights_are_quantized_in_place_and_codes_can_be_moved():
    quantizer, x = KINDS["current"][0], randn(8, 32)
    q = quantizer.make_empty((8, 32), device=DEVICE)
    replace_raw_data(q, buffer := torch.empty(256, dtype=torch.uint8, device=DEVICE))
    quantize_master_weights([q], [x.flatten()], [0], None)
    assert_equal(buffer.view(8, 32), quantizer(x).codes())
    with pytest.raises(ValueError, match="all 256"):
        quantize_master_weights([q], [x.flatten()[:100]], [0], None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: te.MXFP8Quantizer(te.DType.kFloat4E2M1), "fp8_dtype must be"),
        (lambda: te.NVFP4Quantizer(with_rht=True), "with_post_rht_amax"),
        (lambda: te.NVFP4Quantizer(amax_reduction_group=2), "process group"),
        (lambda: te.MXFP8Quantizer(E4M3)(torch.ones(2, dtype=torch.int32)), "dtype int32"),
        (lambda: te.MXFP8Quantizer(E4M3, rowwise=False, columnwise=False)(randn(2)), "rowwise"),
        (lambda: te.QuantizedTensor(randn(2)), "narrowcast.quantize"),
        (lambda: KINDS["row"][0](randn(2)).quantize_(randn(3)), "shape"),
        (lambda: KINDS["row"][0].quantize(randn(2), out=KINDS["mxfp8"][0](randn(2))), "cannot"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_it_compiles():
    quantizer, x = KINDS["mxfp8"][0], randn(40, 150, grad=True)

    def function(x, held):
        q = quantizer(x)
        return q.dequantize() @ held[8:].t(), q

    held = KINDS["block2"][0](randn(40, 150, seed=1))
    got = torch.compile(function, fullgraph=True, backend="aot_eager")(x, held)
    want = function(x, held)
    assert_equal([got[0], got[1].codes()], [want[0], want[1].codes()])
    assert_equal(*(torch.autograd.grad((y.sum() + q.float().sum()), x) for y, q in (got, want)))
