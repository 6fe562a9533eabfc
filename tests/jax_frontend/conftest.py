import gc

import pytest


@pytest.fixture(autouse=True)
def _frozen():
    """Otherwise each full collection of garbage walks all that JAX has cached for earlier tests."""
    gc.collect(1)
    gc.freeze()
