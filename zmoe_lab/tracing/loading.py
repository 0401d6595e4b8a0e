"""Open a saved trace, the folder of a job that is running or was killed, or a profile."""

from zmoe_lab.tables import storage
from zmoe_lab.tables.evidence import derive
from zmoe_lab.tracing.data import PathLike, Trace
from zmoe_lab.tracing.live.records import LiveReader


def load_trace(path: PathLike) -> Trace:
    """Open a folder that a trace or its ranks were saved into, or a PyTorch profiler file or folder."""
    if storage.holds_trace(path):
        data = storage.load(path, LiveReader().read)
        derive(data)
    else:
        from zmoe_lab.tracing.profiler import read_profiles

        data = read_profiles(path)
    return Trace(data.info, data.tables)
