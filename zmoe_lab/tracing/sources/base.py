"""What every source provides."""

from abc import abstractmethod

from zmoe_lab.tracing.recorder import Recorder, Target


class Source(Target):
    """Describes an engine to the recorder, and says when that engine acts. The probes do the measuring."""

    @abstractmethod
    def attach(self, recorder: Recorder) -> None:
        """Hook into the engine so that it calls `recorder`. Add to `undo` whatever removes the hooks."""
