"""Which kernel an attention call goes to, on any device."""

import warnings
from dataclasses import replace

import pytest

from narrowcast_backends import attention, dispatch, first_use
from narrowcast_backends.attention import Site, choose
from narrowcast_backends.backend import KERNELS
from narrowcast_backends.dispatch import Device, Dispatcher, FallbackWarning
from narrowcast_backends.kernels.attention import lower
from narrowcast_core.attention.call import Call
from narrowcast_core.ops.attention import Attend

LLAMA = Call("bfloat16", 32, 8, 128, 128, right=0, square=True)
H100 = Device("gpu", 0, "sm90")
PACKED = {"sequences": "packed"}


@pytest.mark.parametrize(
    ("changes", "for_torch", "for_jax"),
    [
        ({}, "sdpa", "cudnn"),
        ({"dropout": 0.1}, "sdpa", "chunked"),
        ({"dtype": "float32"}, "sdpa_expanded", "chunked"),
        ({"dtype": "float32", "groups": 32}, "sdpa", "chunked"),
        ({"square": False}, "sdpa_expanded", "cudnn"),
        ({"key_size": 192}, "varlen", "cudnn"),
        ({"left": 1023}, "varlen", "cudnn"),
        ({"left": 64, "right": 64}, "varlen", "chunked"),
        ({"left": 1023, "dtype": "float32"}, "flex", "chunked"),
        ({"sequences": "padded"}, "varlen", "cudnn"),
        (PACKED | {"dropout": 0.1, "sinks": True}, "varlen", "chunked"),
        (PACKED | {"square": False}, "flex", "chunked"),
        ({"square": False, "bottom_right": True}, "varlen", "chunked"),
        ({"sequences": "cached", "square": False, "bottom_right": True}, "varlen", "chunked"),
        ({"masked": True}, "sdpa_expanded", "cudnn"),
        ({"bias": "post_scale_bias"}, "sdpa_expanded", "cudnn"),
        ({"bias": "post_scale_bias", "sinks": True}, "chunked", "chunked"),
        ({"bias": "alibi"}, "flex", "chunked"),
        ({"bias": "alibi", "dropout": 0.1}, "chunked", "chunked"),
        ({"max_logit": True}, "flex", "chunked"),
        ({"empty": True}, "chunked", "chunked"),
    ],
)
def test_on_an_h100(changes, for_torch, for_jax):
    for framework, kernel in ("torch", for_torch), ("jax", for_jax):
        choice = choose(LLAMA._replace(**changes), Site(framework, H100))
        ranked = [*attention.KERNELS[framework], "chunked"]
        assert choice.kernel == kernel
        assert list(choice.declined) == ranked[: ranked.index(kernel)]
        assert all(choice.declined.values())


@pytest.mark.parametrize(
    ("framework", "arch", "changes", "kernel", "reason"),
    [
        ("torch", "sm75", {}, "sdpa_expanded", "sm80 or later, not sm75"),
        ("torch", "sm89", PACKED | {"key_size": 256}, "flex", "at most 192 wide on sm89"),
        ("torch", "gfx942", PACKED, "varlen", "packed sequences would need a dense mask"),
        ("torch", "gfx942", {"sinks": True}, "flex", "on ROCm it takes no sinks"),
        ("jax", "sm80", {"key_size": 256}, "chunked", "at most 128 wide on sm80"),
        ("jax", "gfx942", {}, "chunked", "needs an NVIDIA GPU"),
    ],
)
def test_on_other_gpus(framework, arch, changes, kernel, reason):
    choice = choose(LLAMA._replace(**changes), Site(framework, Device("gpu", 0, arch)))
    assert choice.kernel == kernel
    assert reason in str(choice)


def test_what_the_framework_says_counts():
    assert "no fixed order" in choose(LLAMA, Site("jax", H100, True)).declined["cudnn"]
    site = Site("torch", H100, obstacles=(("varlen", ""), ("flex", "it needs Triton")))
    assert choose(LLAMA._replace(left=5), site).kernel == "varlen"
    assert choose(LLAMA._replace(bias="alibi"), site).declined["flex"] == "it needs Triton"


def test_a_gpu_warns_once_of_the_fallback():
    slow, site = LLAMA._replace(bias="alibi", dropout=0.1), Site("torch", H100)
    with dispatch.using(Dispatcher(None, None)), warnings.catch_warnings():
        with pytest.warns(FallbackWarning, match="flex: it takes no dropout"):
            attention.route(slow, site)
        warnings.simplefilter("error")
        assert attention.route(slow, site) == attention.last_choice().kernel == "chunked"


def test_the_reference_can_be_asked_for():
    with dispatch.using(Dispatcher("reference", None)):
        assert attention.route(LLAMA, Site("torch", H100)) == "chunked"
    assert attention.last_choice().declined["sdpa"] == "NARROWCAST_BACKEND=reference"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"left": 1023}, None),
        ({"value_size": 256}, "at most 128 wide"),
        ({"dtype": "float32"}, "not float32"),
        ({"partial": True}, "other devices"),
        ({"scale": -1.0}, "above 0"),
    ],
)
def test_fp8_comes_first_where_a_recipe_asks_for_it(changes, reason):
    choice = choose(LLAMA._replace(fp8="e4m3", **changes), Site("torch", H100))
    assert reason in choice.declined["fp8"] if reason else choice.kernel == "fp8"


def test_fp8s_first_use_on_a_gpu_is_tried(monkeypatch):
    import torch

    from narrowcast.torch import _host as torch_host

    dispatcher = Dispatcher("cuda", "sm90")
    monkeypatch.setattr(dispatcher, "serves", lambda device: True)
    trial = dispatcher, H100, torch_host.bench(torch.device("cpu")), "e4m3"
    with dispatch.using(dispatcher):
        with monkeypatch.context() as patch:
            patch.setitem(KERNELS, Attend, lambda op, *rest: lower(replace(op, right=1), *rest))
            with pytest.raises(first_use.MismatchError, match="Attend has a"):
                first_use.vouch_attention(*trial)
        torch_host._resolve.cache_clear()
        first_use.vouch_attention(*trial)
