"""Discovery and launches through the vendors' real bindings, against a mock of their drivers."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
STREAM = 0x7F00DEADBEE0
VENDORS = {
    "cuda": ("cuda", "libcuda.so.1", "-DNVIDIA", "sm90", 256),
    "rocm": ("hip", "libamdhip64.so", "-DAMD", "gfx942", 512),
}


def address(position):
    return 4096 * (position + 1)


@pytest.fixture(scope="module", params=VENDORS)
def calls(request, tmp_path_factory):
    """What the driver was asked, by label. Two processes with no compiler share a cold cache."""
    binding, library, flag, *_ = VENDORS[request.param]
    if not shutil.which("cc") or not importlib.util.find_spec(binding):
        pytest.skip(f"needs a C compiler for the mock, and narrowcast[{request.param}]")
    folder = tmp_path_factory.mktemp(request.param)
    build = ["cc", "-shared", "-fPIC", flag, HERE / "mock_gpu.c", "-o", folder / library, "-ldl"]
    subprocess.run(build, check=True)
    (folder / "lib").mkdir()
    shutil.copy(folder / library, folder / "lib")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("NARROWCAST")} | {
        "NARROWCAST_BACKEND": request.param,
        "LD_LIBRARY_PATH": str(folder),
        "ROCM_PATH": str(folder),
        "PATH": str(folder),
        "TRITON_CACHE_DIR": str(folder / "cache"),
    }
    command = [
        sys.executable,
        HERE / "drive_mock_gpu.py",
        folder / library,
    ]
    processes = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(2)
    ]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert outputs[0] == outputs[1]
    assert len([*folder.glob("cache/*/*.cubin"), *folder.glob("cache/*/*.hsaco")]) == 2
    grouped = {"vendor": request.param, (label := "discovery"): []}
    for entry in map(json.loads, outputs[0].splitlines()):
        if entry["call"] == "begin":
            grouped[label := entry["label"]] = []
        else:
            grouped[label].append(entry)
    return grouped


def test_discovery_creates_no_context(calls):
    vendor = calls["vendor"]
    assert calls["discovery"] == [
        {"call": "found", "arch": VENDORS[vendor][3], "backend": vendor, "native": True}
    ]


def test_a_launch_gets_its_device_stream_and_arguments(calls):
    assert {"call": "load", "elf": 1, "device": 1} in calls["256 rows"]
    launch = calls["1001 rows"][-1]
    assert launch.pop("shared") > 0
    assert launch == {
        "call": "launch",
        "name": "quantize_kernel",
        "grid": 8 * 8,
        "threads": VENDORS[calls["vendor"]][4],
        "stream": STREAM,
        "extra": 0,
        "device": 1,
        "arguments": [*map(address, (0, 5, 6, 7, 8)), 1001, 1024, 1024, 1008, 0, 0, 0, 0],
    }


def test_a_new_row_count_compiles_nothing(calls):
    for label in "1 rows", "1001 rows", f"{1 << 22} rows", "refused, 77 rows":
        assert [entry["call"] for entry in calls[label]] == ["launch"]


def test_what_the_blas_refuses_goes_to_the_triton_product(calls):
    *before, launch = calls["refused, 256 rows"]
    assert launch["name"] == "matmul_kernel"
    if calls["vendor"] == "cuda":  # It needs more than the default 48 KiB of shared memory.
        assert before[-1] == {"call": "attribute", "values": [8, launch["shared"], 1]}
        assert "no algorithm" in calls["end"][0]["notes"][0]


def test_cublaslt_descriptors(calls):
    if calls["vendor"] != "cuda":
        pytest.skip("only CUDA binds its BLAS")
    e4m3, e5m2, bf16, fp16, fp32 = 28, 29, 14, 2, 0
    common = {
        "0": 0,
        "3": 1,
        "17": address(4),
        "18": address(1),
    }  # A is transposed, and is our rhs.
    (bias,), (total,), (block,) = calls["bias"], calls["sum"], calls["block"]
    assert bias == {
        "call": "gemm",
        "attributes": common | {"7": 4, "8": address(6), "25": 1, "26": bf16},
        "A": [address(3), e4m3, 512, 48, 512],
        "B": [address(0), e4m3, 512, 100, 512],
        "C": [address(8), bf16, 48, 100, 48],
        "D": [address(8), bf16, 48, 100, 48],
        "alpha": 1,
        "beta": 0,
        "workspace": [address(9), 1024],
        "stream": STREAM,
    }
    assert (total["attributes"], total["beta"], total["B"][1]) == (common, 1, e5m2)
    assert total["C"] == total["D"] == [address(7), fp32, 48, 100, 48]
    assert (block["attributes"], block["D"][1]) == (common | {"31": 5, "32": 4}, fp16)


def test_cublaslt_descriptors_for_microscaling_and_other_layouts(calls):
    if calls["vendor"] != "cuda":
        pytest.skip("only CUDA binds its BLAS")
    (fp4,), (mx,), (turned,), (plain,) = map(calls.get, ("nvfp4", "mxfp8", "turned", "decoded"))
    scales = {"0": 0, "17": address(3), "18": address(1)}
    # Both sides in FP4 with UE4M3 scales, sized in values; alpha and beta are on the device.
    assert fp4["attributes"] == scales | {"2": 1, "3": 1, "31": 1, "32": 1}
    assert (fp4["A"], fp4["B"]) == ([address(2), 33, 512, 48, 512], [address(0), 33, 512, 96, 512])
    assert (fp4["alpha"], fp4["beta"]) == (address(7), address(7) + 16)
    assert (mx["attributes"], mx["alpha"]) == (scales | {"3": 1, "31": 2, "32": 2}, 1)
    assert calls["12.8.3"][0]["attributes"] == mx["attributes"] | {"14": 1}
    # A is [n, k] as it lies, and B, [m, k], is to be transposed.
    assert turned["attributes"] == scales | {"4": 1}
    assert (turned["A"][2:], turned["B"][2:]) == ([48, 512, 48], [96, 512, 96])
    assert (plain["attributes"], plain["A"][1], plain["B"][1]) == ({"0": 0, "3": 1}, 14, 14)
