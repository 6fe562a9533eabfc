"""DDP on one GPU, over NCCL: the reduction of delayed amaxes, and the first broadcast."""

import pytest

from narrowcast_backends import dispatch

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available()
    or dispatch.current().backend is None
    or dispatch.current().interpreted,
    reason="needs a GPU",
)


def a_group_of_one():
    from torch_ddp_support import like_one_device, quantized_weights

    like_one_device()
    quantized_weights()


def test_one_rank_has_the_bits_of_no_ranks():
    import ranks

    ranks.run(1, a_group_of_one, gpu=True, timeout=900)
