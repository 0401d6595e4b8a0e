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
def real(ranks):
    """`real(**options)` is the trace of a small MoE on four `lab` ranks."""
    traces = {}

    def get(**options):
        key = tuple(sorted(options.items()))
        if key not in traces:
            settings = {
                "steps": 2,
                "experts": 4,
                "ep_size": 2,
                "width": 32,
                "context": 32,
                "bucket": 10_000,
            } | options
            traces[key] = ranks(4).run(lambda: train(**settings)).trace
        return traces[key]

    return get
