"""How a rank's recordings reach the process that launched it."""

from collections.abc import Callable

from zmoe_lab.tracing.assembly.chunk import Chunk

_sink: Callable[[Chunk], object] | None = None
stops: list[Callable[[BaseException | None], None]] = []  # each running recorder keeps its `stop` here


def set_sink(sink: Callable[[Chunk], object] | None) -> None:
    """Give every chunk from now on to `sink`, as its step finishes."""
    global _sink
    _sink = sink


def has_sink() -> bool:
    return _sink is not None


def flush(error: BaseException | None = None) -> None:
    """Stop the open recordings and send their last chunks. `error` is what ended the work, if any.

    Another thread may call this while the training thread is stuck in a collective.
    """
    for stop in list(stops):
        stop(error)


def send(chunk: Chunk) -> None:
    if _sink is not None:
        _sink(chunk)
