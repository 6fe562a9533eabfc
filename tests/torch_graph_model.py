"""A model of CUDA graphs for a CPU: it replays recorded operations on the memory that they used."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Graph(TorchDispatchMode):
    """None of narrowcast's Python runs in a replay, and nothing may read a value in a capture."""

    def __init__(self):
        super().__init__()
        self.steps, self.replays = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "narrowcast":
            with self:
                key = torch._C.DispatchKey.CompositeExplicitAutograd
                return function._op_dk(key, *args, **kwargs or {})
        assert function is not torch.ops.aten._local_scalar_dense.default
        results = function(*args, **kwargs or {})
        # As aliases, so that autograd sees no further owner of the tensors.
        step = function, args, kwargs, results
        self.steps.append(tree_map_only(torch.Tensor, lambda x: x.data, step))
        return results

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        self.replays += 1
        for function, args, kwargs, results in self.steps:
            fresh = tree_leaves(function(*args, **kwargs or {}))
            for old, new in zip(tree_leaves(results), fresh, strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Capturer:
    graphs = []  # noqa: RUF012

    def __init__(self, pool, device):
        self.graphs.clear()

    available = staticmethod(lambda: True)
    warming_up = staticmethod(contextlib.nullcontext)

    def capturing(self):
        self.graphs.append(Graph())
        return self.graphs[-1]
