"""Recipes, plans, and the table of architectures."""

import pickle

import pytest

import narrowcast as nc
from narrowcast import recipe as r
from narrowcast_core.capabilities import Capabilities
from support import RECIPES

FP8 = {"delayed", "current", "row", "block"}
E4, E5, DELAYED = nc.Cast("e4m3"), nc.Cast("e5m2"), nc.Cast("e4m3", scale="delayed")


def summary(plan):
    def one(cast):
        return (
            f"{cast.format} {cast.block[0]}x{cast.block[1]}"
            + " rht" * bool(cast.hadamard)
            + " sr" * cast.stochastic
        )

    return [f"{one(p.lhs)}, {one(p.rhs)}" + " fast" * p.fast_accumulate for p in plan.products()]


@pytest.mark.parametrize(
    ("name", "rule", "products"),
    [
        (
            "delayed",
            "delayed",
            ["e4m3 0x0, e4m3 0x0 fast", "e5m2 0x0, e4m3 0x0", "e5m2 0x0, e4m3 0x0"],
        ),
        (
            "current",
            "float32",
            ["e4m3 0x0, e4m3 0x0 fast", "e5m2 0x0, e4m3 0x0", "e5m2 0x0, e4m3 0x0"],
        ),
        ("row", "pow2", ["e4m3 1x0, e4m3 1x0 fast", "e4m3 1x0, e4m3 1x0", "e4m3 1x0, e4m3 1x0"]),
        ("block", "pow2", ["e4m3 1x128, e4m3 128x128"] * 2 + ["e4m3 1x128, e4m3 1x128"]),
        ("mxfp8", "mx_round_up", ["e4m3 1x32, e4m3 1x32"] * 3),
        ("mxfp4", "mx_even", ["e2m1 1x32, e2m1 1x32"] * 3),
        (
            "nvfp4",
            "nvfp4",
            [
                "e2m1 1x16, e2m1 16x16",
                "e2m1 1x16 sr, e2m1 16x16",
                "e2m1 1x16 rht sr, e2m1 1x16 rht",
            ],
        ),
    ],
)
def test_default_plans(name, rule, products):
    recipe = RECIPES[name]
    assert summary(recipe.plan()) == products
    assert {cast.scale for cast in recipe.plan().casts()} == {rule}
    assert len({recipe, type(recipe)(), pickle.loads(pickle.dumps(recipe))}) == 1


def test_options_take_effect():
    assert r.Float8BlockScaling(use_f32_scales=True).plan().wgrad.lhs.scale == "float32"
    assert r.Float8CurrentScaling(use_power_2_scales=True).plan().fprop.lhs.scale == "pow2"
    assert r.Float8CurrentScaling(fp8_gemm_wgrad=r.MMParams(False)).plan().wgrad.fast_accumulate
    assert r.MXFP8BlockScaling(fp8_format=r.Format.HYBRID).plan().dgrad.lhs.format == "e5m2"
    assert r.MXFP8BlockScaling(enable_2d_quantization=True).plan().dgrad.rhs.block == (32, 32)
    assert r.Float8BlockScaling(
        x_block_scaling_dim=2, w_block_scaling_dim=1
    ).plan().wgrad.rhs.block == (128, 128)
    assert {c.hadamard for c in r.MXFP4BlockScaling(use_hadamard=True).plan().casts()} == {"plain"}
    assert summary(r.NVFP4BlockScaling(True, True, True).plan()) == ["e2m1 1x16, e2m1 1x16"] * 3
    assert r.DelayedScaling(interval=1, override_linear_precision=[False] * 3) == r.DelayedScaling()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: r.DelayedScaling(fp8_format=r.Format.E5M2), "Format.HYBRID; got Format.E5M2"),
        (lambda: r.DelayedScaling(amax_history_len=0), "amax_history_len .* got 0"),
        (lambda: r.DelayedScaling(amax_compute_algo="mean"), "'mean'"),
        (lambda: r.DelayedScaling(margin=float("nan")), "margin .* nan"),
        (lambda: r.DelayedScaling(backward_override="dequantized"), "backward_override"),
        (lambda: r.DelayedScaling(interval=2), "interval=2"),
        (lambda: r.DelayedScaling(histroy=2), "histroy"),
        (lambda: r.Float8CurrentScaling(fp8_dpa="yes"), "fp8_dpa .* 'yes'"),
        (lambda: r.Float8CurrentScaling(fp8_gemm_dgrad=True), "MMParams"),
        (lambda: r.Float8BlockScaling(x_block_scaling_dim=2), "at most one"),
        (lambda: r.Float8BlockScaling(w_block_scaling_dim=3), "got 3"),
        (lambda: r.Float8BlockScaling(fp8_gemm_fprop=r.MMParams(False)), "fp8_gemm_fprop"),
        (lambda: r.MXFP8BlockScaling(margin=1), "margin=1"),
        (lambda: r.NVFP4BlockScaling(nvfp4_4over6="all"), "nvfp4_4over6"),
        (lambda: nc.Cast("e3m4"), "'e3m4'"),
        (lambda: nc.Cast("e4m3", (1, -1)), "-1"),
        (lambda: nc.Cast("e4m3", 128), "pair"),
        (lambda: nc.Cast("e4m3", (1, 16), "nvfp4"), "e2m1"),
        (lambda: nc.Cast("e4m3", (1, 32), "delayed"), r"block \(0, 0\)"),
        (lambda: nc.Cast("e4m3", (1, 32), "mx_floor", 1e-3), "amax_epsilon"),
        (lambda: r.Product(nc.Cast("e4m3", hadamard="plain"), E4), "Hadamard"),
        (lambda: r.Plan(r.Product(E4, E4), None, r.Product(E4, DELAYED)), "wgrad.rhs"),
        (lambda: r.Plan(E4, None, None), "fprop must be a Product"),
        (lambda: nc.capabilities("sm90").supports("row"), "got 'row'"),
    ],
)
def test_bad_options_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    ("arch", "native"),
    [
        *((arch, FP8) for arch in ("sm89", "SM_90a", "gfx942:xnack-", "gfx1200", "gfx1201")),
        *((arch, set(RECIPES)) for arch in ("sm100", "sm103", "sm120", "sm121")),
        ("gfx950", FP8 | {"mxfp8", "mxfp4"}),
        *((arch, set()) for arch in ("cpu", "sm80", "gfx90a", "sm999", "", "tpu v9")),
    ],
)
def test_what_is_native(arch, native):
    answers = {name: nc.capabilities(arch).supports(recipe) for name, recipe in RECIPES.items()}
    assert {name for name, answer in answers.items() if answer} == native
    assert (
        nc.capabilities(arch).default_recipe()
        == RECIPES["mxfp8" if "mxfp8" in native else "current"]
    )
    assert all(answer.native != bool(answer.reason) for answer in answers.values())


def test_a_gpu_gates_and_a_cpu_emulates():
    with pytest.raises(
        ValueError, match=r"sm90.* delayed, current, row, block\. Pass emulate=True"
    ):
        nc.capabilities("sm90").resolve(RECIPES["mxfp8"])
    assert (
        nc.capabilities("sm90").resolve(RECIPES["mxfp8"], emulate=True) == RECIPES["mxfp8"].plan()
    )
    assert nc.capabilities("cpu").resolve(RECIPES["nvfp4"]) == RECIPES["nvfp4"].plan()


def test_only_gfx942_turns_fp8_into_fnuz():
    own = r.Plan(r.Product(E4, E4), r.Product(E5, E4), None)
    assert summary(nc.capabilities("gfx942").resolve(own)) == [
        "e4m3fnuz 0x0, e4m3fnuz 0x0",
        "e5m2fnuz 0x0, e4m3fnuz 0x0",
    ]
    assert nc.capabilities("gfx950").resolve(own) == own
    assert nc.capabilities("gfx942").resolve(RECIPES["mxfp8"], True) == RECIPES["mxfp8"].plan()
    assert "not e4m3fnuz" in nc.capabilities("sm90").supports(own.as_fnuz()).reason


def test_this_machines_libraries_are_checked():
    found = {"triton": (3, 6, 0), "cuda": (12, 4)}
    assert Capabilities("sm90", found).supports(RECIPES["block"]).native
    assert (
        "cuda 12.8 or newer; found 12.4"
        in Capabilities("sm100", found).supports(RECIPES["block"]).reason
    )


def test_a_recipe_tells_its_kind():
    kinds = "delayed", "float8_current_scaling", "float8_block_scaling", "mxfp8", "mxfp4", "nvfp4"
    found = {name: [k for k in kinds if getattr(recipe, k)()] for name, recipe in RECIPES.items()}
    assert list(found.values()) == [[kinds[0]], [kinds[1]], [], *([k] for k in kinds[2:])]
    assert [recipe.float8_per_tensor_scaling() for recipe in RECIPES.values()].count(True) == 2
    assert r.CustomRecipe(qfactory=lambda role: E4).custom()
