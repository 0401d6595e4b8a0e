"""A step of a save or a load succeeds on all ranks, or fails on all with the same words."""

from collections.abc import Iterator
from contextlib import contextmanager

from zmoe_lab.comm import control
from zmoe_lab.engine.checkpoint.manifest import CheckpointError


@contextmanager
def together(action: str) -> Iterator[None]:
    """The block must start no collective, since a rank that fails would never join it."""
    failure, words = None, None
    try:
        yield
    except Exception as error:
        failure = error
        words = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
    (failed,) = control.gather_at(f"tries to {action}", words is not None)
    if any(failed):
        causes = dict.fromkeys(cause for cause in control.all_gather_json(words) if cause is not None)
        raise CheckpointError(f"Could not {action}. " + "\n".join(list(causes)[:8])) from failure
