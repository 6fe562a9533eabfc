"""Where a step's time goes. On a GPU, PyTorch's profiler sees every kernel, JAX's too."""

import time
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity

from narrowcast.cli.bench.workload import Workload

_MARGIN_SECONDS = 0.05
"""The profiler drops a kernel that the GPU's clock puts outside its window."""


def can_see(framework: str, on_gpu: bool) -> bool:
    return framework == "torch" or (on_gpu and torch.cuda.is_available())


def kernels(workload: Workload, variant: str, on_gpu: bool) -> list[dict[str, Any]]:
    """Those of one step, or a CPU's operators, the costliest first, with each call's time."""
    step = workload.variants[variant]().step
    for _ in range(2):
        workload.wait(step())
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity], acc_events=True) as profile:
        time.sleep(_MARGIN_SECONDS * on_gpu)
        workload.wait(step())
        time.sleep(_MARGIN_SECONDS * on_gpu)
    calls: dict[str, list[float]] = {}
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        if not event.is_user_annotation and (event.device_type == DeviceType.CUDA) == on_gpu:
            spent = event.self_device_time_total if on_gpu else event.self_cpu_time_total
            calls.setdefault(event.name, []).append(round(spent, 2))
    if not calls:
        raise RuntimeError("the profiler saw no kernel; is another profiler attached to the GPU?")
    costliest = sorted(calls, key=lambda name: -sum(calls[name]))
    return [{"name": name, "microseconds": calls[name]} for name in costliest]
