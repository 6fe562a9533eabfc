"""`parallel_cross_entropy` in PyTorch, against `torch.nn.functional.cross_entropy`."""

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

import narrowcast.torch as te
import ranks
from narrowcast.torch import _host, _logits
from torch_support import DEVICE, assert_equal, randn, saved_tensors


def targets(x):
    target = torch.randint(x.shape[-1], x.shape[:-1], device=DEVICE)
    target.view(-1)[1] = -100
    return target


def stock(x, target, label_smoothing=0.0, reduce_loss=False):
    options = {"label_smoothing": label_smoothing, "reduction": "mean" if reduce_loss else "none"}
    loss = functional.cross_entropy(x.float().flatten(0, -2), target.flatten(), **options)
    return loss if reduce_loss else loss.view(target.shape)


def step(function, x, *arguments):
    loss = function(x := x.detach().requires_grad_(), *arguments)
    return loss.detach(), *torch.autograd.grad(loss, x, randn(*loss.shape))


VIEWS = {
    "transposed": lambda x: x.transpose(0, 1),
    "padded vocabulary": lambda x: x[..., :37],
    "shifted, and off the boundary": lambda x: x[:, :-1, 3:],
}


@pytest.mark.backend
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_read_where_it_lies(view, monkeypatch):
    def launch(executable, arrays):
        logits = arrays[0]
        assert logits.is_contiguous()
        assert logits.data_ptr() == whole.data_ptr()
        return real(executable, arrays)

    real, whole = _host.launch, randn(2, 3, 40).bfloat16()
    monkeypatch.setattr(_host, "launch", launch)
    monkeypatch.setattr(_logits, "PIECE", 80)
    x = VIEWS[view](whole)
    target = targets(x)
    got = step(te.parallel_cross_entropy, x, target, 0.1)
    torch.testing.assert_close(got, step(stock, x, target, 0.1))
    assert got[0].is_contiguous()
    assert VIEWS["transposed"](got[1]).is_contiguous() == (view == "transposed")


@pytest.mark.backend
def test_the_logits_are_saved_as_they_are_and_serve_twice():
    x, losses = randn(3, 99).half().requires_grad_(), []
    before, target = x.detach().clone(), targets(x)
    saved = saved_tensors(lambda: losses.append(te.parallel_cross_entropy(x, target, 0.0, True)))
    assert [t.data_ptr() for t in saved if t.numel() > 6] == [x.data_ptr()]
    first, second = (torch.autograd.grad(losses, x, retain_graph=True) for _ in range(2))
    assert_equal((first, x.detach()), (second, before))
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(losses, x, create_graph=True)


def test_one_compiled_graph_serves_any_batch():
    def loss(x, target):
        return te.parallel_cross_entropy(x.transpose(0, 1)[..., :37], target, 0.1, True)

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape, stance in ((2, 3), "default"), ((4, 5), "fail_on_recompile"):
        x = randn(*shape, 40)
        target = targets(x.transpose(0, 1)[..., :37])
        with torch.compiler.set_stance(stance):
            assert_equal(step(compiled, x, target), step(loss, x, target))


def _split():
    rank, group = dist.get_rank(), dist.group.WORLD
    x = randn(3, 2, 14)
    target, mine = targets(x), slice(7 * rank, 7 * rank + 7)
    masked = x.clone()
    masked[0, 0, :7], target[0, 0] = -torch.inf, 7
    for logits, options in (masked, (0.0, False)), (x, (0.2, True)):
        # The ranks' layouts need not be alike.
        shard = (logits.transpose(0, 1).contiguous().transpose(0, 1) if rank else logits)[..., mine]
        with ranks.Wire() as wire:
            got = step(te.parallel_cross_entropy, shard, target, *options, group)
        loss, dx = step(stock, logits, target, *options)
        torch.testing.assert_close(got, (loss, dx[..., mine]))
        assert [(sent.kind, sent.size) for sent in wire] == [("all_gather", 16 * 6)]
    assert te.parallel_cross_entropy(x[:0], target[:0], 0.0, True, group) == 0
    with pytest.raises(ValueError, match=r"same width .* got 14 on rank 0; 13 on rank 1"):
        te.parallel_cross_entropy(x[..., rank:], target, dist_process_group=group)


def test_a_vocabulary_split_across_ranks():
    ranks.run(2, _split)
