import os
import pickle

import pytest

from tests.views.runs import train
from tests.views.synthetic import synthetic


@pytest.fixture(scope="session")
def healthy():
    return synthetic()


@pytest.fixture(scope="session")
def broken():
    return synthetic(expert_ratio=2, norm_ratio=0.5)


@pytest.fixture(scope="session")
def real(ranks, tmp_path_factory):
    """`real(**options)` is the trace of a small MoE on four `lab` ranks. Parallel workers share the runs."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent  # this run's own, which holds a folder per worker

    def get(**options):
        file = folder / "-".join(["real", *(f"{name}={options[name]}" for name in sorted(options))])
        if not file.exists():
            sizes = {"steps": 2, "experts": 4, "ep_size": 2, "width": 32, "context": 32, "bucket": 10_000}
            partial = tmp_path_factory.mktemp("real") / "trace"
            partial.write_bytes(pickle.dumps(ranks(4).run(lambda: train(**sizes | options)).trace))
            partial.replace(file)
        return pickle.loads(file.read_bytes())

    return get
