"""FSDP2 on one GPU, over NCCL: its streams, the kernels, and a checkpoint."""

import pytest

from narrowcast_backends import dispatch
from support import STEADY

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available()
    or dispatch.current().backend is None
    or dispatch.current().interpreted,
    reason="needs a GPU",
)


def train_and_resume(name, path):
    import torch.distributed.checkpoint as dcp

    from torch_fsdp_support import KINDS, assert_alike, both, build, load, pair, sgd, shard, train

    for kind in KINDS:
        for reshard in True, False:
            models = pair(name, kind, reshard_after_forward=reshard)
            runs = [(model, name, sgd(model)) for model in models]
            assert_alike(*(train(*run, range(3)) for run in runs), kind)
        dcp.async_save(both(models[1], runs[1][2]), checkpoint_id=path / kind).result()
        fresh = shard(build(name, kind, seed=1), name, kind)
        load(fresh, optimizer := sgd(fresh), path / kind)
        assert_alike(train(fresh, name, optimizer, (4, 5)), train(*runs[0], (4, 5)), kind)


@pytest.mark.parametrize("name", STEADY)
def test_one_rank_has_the_unsharded_bits(name, tmp_path):
    import ranks

    ranks.run(1, train_and_resume, name, tmp_path, gpu=True, timeout=900)
