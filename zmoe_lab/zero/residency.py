"""Stage 3: which parameters are whole right now.

A parameter is whole while something holds it, or because it will be needed soon. Every decision here
follows from the order of module calls alone, so all ranks start the same gathers in the same order.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from zmoe_lab.comm import control
from zmoe_lab.zero.gather import Gatherer
from zmoe_lab.zero.settings import ZeroSettings
from zmoe_lab.zero.shard import Shard, State


class Residency:
    def __init__(self, settings: ZeroSettings, gatherer: Gatherer) -> None:
        self._settings, self.gatherer = settings, gatherer
        self._holds: Counter[Shard] = Counter()
        self._kept: set[Shard] = set()
        self._positions: dict[Shard, int] = {}  # an expert's name differs between ranks; this does not

    def add(self, shard: Shard) -> None:
        self._positions[shard] = len(self._positions)
        self.gatherer.empty(shard)

    def hold(self, shards: Sequence[Shard], upcoming: Iterable[Shard] = (), place: str | None = None) -> None:
        """Make `shards` whole, and start on the first of `upcoming` so that they arrive during compute.

        With a `place`, first check that all ranks are about to start the same gathers.
        """
        needed = [shard for shard in shards if shard.state is State.RELEASED]
        ahead = self._within_window(upcoming, needed)
        if place is not None and (needed or ahead):
            control.assert_ranks_agree(
                place, key=[self._positions[shard] for shard in (*shards, *needed, *ahead)]
            )
        for shard in needed:
            self.gatherer.start(shard, prefetch=False)
        for shard in ahead:
            self.gatherer.start(shard, prefetch=True)
        for shard in shards:
            self.gatherer.wait(shard)
        self._holds.update(shards)
        self._kept.difference_update(shards)

    def _within_window(self, upcoming: Iterable[Shard], needed: Sequence[Shard]) -> list[Shard]:
        window = self._settings.prefetch_bucket_size
        room = self._settings.max_live_parameters - self.gatherer.live_numel - sum(s.numel for s in needed)
        ahead: dict[Shard, None] = {}
        for shard in upcoming:
            if (window := window - shard.numel) < 0:
                break
            if shard.state is State.RELEASED and shard not in needed and shard not in ahead:
                if (room := room - shard.numel) < 0:
                    break
                ahead[shard] = None
        return list(ahead)

    def let_go(
        self, shards: Sequence[Shard], reuse_distance: float = float("inf"), spare_views: bool = False
    ) -> None:
        """End a hold. `reuse_distance` is how many elements will be used before these are needed again."""
        self._holds.subtract(shards)
        for shard in shards:
            if self._holds[shard] or shard.state is not State.WHOLE:
                continue
            soon = reuse_distance < self._settings.max_reuse_distance
            if soon and self.gatherer.live_numel <= self._settings.max_live_parameters:
                self._kept.add(shard)
                self.gatherer.set_aside(shard)
            else:
                self.gatherer.release(shard, spare_views)

    def is_held(self, shard: Shard) -> bool:
        return self._holds[shard] > 0

    def release_idle(self, kept_too: bool) -> None:
        """Release what was prefetched in vain and, with `kept_too`, what was kept for a reuse."""
        if kept_too:
            self._kept.clear()
        for shard in list(self.gatherer.live):
            if not self._holds[shard] and shard not in self._kept:
                self.gatherer.release(shard)
