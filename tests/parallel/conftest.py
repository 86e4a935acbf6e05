import os
from contextlib import closing

import pytest
import torch

from cloud_agents.engine.parallel.group import Groups
from cloud_agents.engine.parallel.options import GroupOptions


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def groups(request):
    """Two ranks, or one for each GPU up to two. They take seconds to start, so tests share them."""
    count = 2 if request.param == "cpu" else min(2, torch.cuda.device_count())
    if not count:
        pytest.skip("this machine has no CUDA device")
    first = torch.device("cpu" if request.param == "cpu" else "cuda:0")
    with (
        pytest.MonkeyPatch.context() as patch,
        closing(Groups(GroupOptions(count), first, 1)) as groups,
    ):
        # A rank must be able to import a test's own loss.
        patch.setenv("PYTHONPATH", str(request.config.rootpath), prepend=os.pathsep)
        yield groups
