"""Runs a function on several ranks, each a fresh process, and reads what they really sent."""

import atexit
import datetime
import faulthandler
import gc
import importlib.util
import math
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist

from narrowcast_backends.dispatch import FallbackWarning

# Ranks are forked from a server that has done the slow imports, so one starts in milliseconds.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    [
        "narrowcast.torch",
        "pytest",
        "torch._dynamo.backends.common",
        "torch._inductor.debug",
        "torch._inductor.pattern_matcher",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
    ]
)
atexit.register(multiprocessing.forkserver._forkserver._stop)  # So that `time` counts the ranks.


def _give_gloo_one_worker():
    """With its two, DTensor's own gathers can corrupt the heap: see docs/distributed.md."""
    gloo, start = dist.ProcessGroupGloo, dist.ProcessGroupGloo.__init__

    def with_one_worker(self, store, rank, size, timeout):
        options = gloo._Options()
        options._devices, options._threads = [gloo.create_device(interface="lo")], 1
        options._timeout = timeout
        start(self, store, rank, size, options)

    gloo.__init__ = with_one_worker


def _rank(rank, world, folder, gpu, timeout, path, name, args, pipe):
    gc.freeze()  # Or a collection would copy every page that the rank shares with the server.
    faulthandler.enable()
    os.environ.update(NCCL_SOCKET_IFNAME="lo", TORCH_FR_BUFFER_SIZE="9999")
    if not gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    warnings.simplefilter("error", FallbackWarning)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    _give_gloo_one_worker()
    try:
        spec = importlib.util.spec_from_file_location("on_ranks", path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if gpu else "gloo",
            store=dist.FileStore(f"{folder}/store", world),
            rank=rank,
            world_size=world,
            timeout=datetime.timedelta(seconds=timeout),
        )
        pipe.send_bytes(pickle.dumps((None, getattr(module, name)(*args))))
    except BaseException:
        pipe.send_bytes(pickle.dumps((traceback.format_exc(), None)))
    pipe.poll(timeout)  # Its peers may still be reading what it sent.


def run(world, function, *args, gpu=False, timeout=180):
    """Each rank's `function(*args)`, which is defined at the top of its file.

    A rank imports that file anew, so `torch_support.DEVICE` is the CPU there, unless `gpu`.
    """
    where = function.__code__.co_filename, function.__name__
    ranks, results, deadline = {}, {}, time.monotonic() + timeout
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(world):
                ours, theirs = _processes.Pipe()
                given = rank, world, folder, gpu, timeout, *where, args, theirs
                ranks[ours] = _processes.Process(target=_rank, args=given)
                ranks[ours].start()
                theirs.close()
            while waiting := [pipe for pipe in ranks if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, f"{len(waiting)} of {world} ranks hang"
                for pipe in ready:
                    failure, results[pipe] = pickle.loads(pipe.recv_bytes())
                    assert not failure, f"rank {list(ranks).index(pipe)} failed:\n{failure}"
        finally:
            for process in ranks.values():
                process.kill()
                process.join()
    return [results[pipe] for pipe in ranks]


class Sent(NamedTuple):
    """`kind` is all_gather, all_reduce, all_to_all or broadcast. Gloo's reduce-scatter is an
    all_reduce. `size` is the bytes of this rank's operand."""

    kind: str
    dtype: str
    size: int
    group: str


_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}


class Wire(list):
    """`with Wire() as wire:` lists the collectives that gloo's own flight recorder saw start."""

    def _entries(self):
        return pickle.loads(torch._C._distributed_c10d._dump_fr_trace()).get("entries", [])

    def __enter__(self):
        self._first = max((entry["record_id"] for entry in self._entries()), default=-1) + 1
        return self

    def __exit__(self, *_):
        for entry in self._entries():
            if entry["record_id"] >= self._first:
                dtype = next(iter(entry["input_dtypes"]), "")
                size = sum(map(math.prod, entry["input_sizes"])) * _BYTES.get(dtype, 1)
                kind = entry["profiling_name"].partition(":")[2]
                self.append(Sent(kind, dtype, size, entry["process_group"][0]))

    def bytes(self, kind=None):
        return sum(sent.size for sent in self if kind in (None, sent.kind))
