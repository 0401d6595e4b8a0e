"""Stage 3: decide which parameters are unsharded right now.

A parameter is unsharded while it is in use, or because it will be needed soon. Every decision here
follows from the order of module calls alone, so all ranks start the same gathers in the same order.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from zmoe_lab.comm import control
from zmoe_lab.zero.core.shard import Shard, State
from zmoe_lab.zero.settings import ZeroSettings
from zmoe_lab.zero.stage3.gatherer import Gatherer


class ParameterCoordinator:
    def __init__(self, settings: ZeroSettings, gatherer: Gatherer) -> None:
        self._settings, self.gatherer = settings, gatherer
        self.shard_of: dict[int, Shard] = {}  # by the parameter's id; persistent ones are not here
        self._positions: dict[Shard, int] = {}  # an expert's name differs between ranks; this does not
        self._users: Counter[Shard] = Counter()  # calls of `unshard` that still await their `reshard`
        self._kept: set[Shard] = set()  # not in use, but needed again soon

    def add(self, shard: Shard) -> None:
        self.shard_of[id(shard.param)], self._positions[shard] = shard, len(self._positions)
        self.gatherer.free_at_start(shard)

    def unshard(
        self, shards: Sequence[Shard], upcoming: Iterable[Shard] = (), place: str | None = None
    ) -> None:
        """Gather `shards`, and prefetch the first of `upcoming` so that they arrive during compute.

        With a `place`, first check that all ranks are about to start the same gathers.
        """
        needed = [shard for shard in shards if shard.state is State.SHARDED]
        ahead = self._to_prefetch(upcoming, needed)
        if place is not None and (needed or ahead):
            self._assert_same_gathers(place, [*shards, *needed, *ahead])
        for shard in needed:
            self.gatherer.start(shard, prefetch=False)
        for shard in ahead:
            self.gatherer.start(shard, prefetch=True)
        for shard in shards:
            self.gatherer.wait(shard)
        self._users.update(shards)
        self._kept.difference_update(shards)

    def reshard(
        self, shards: Sequence[Shard], reuse_distance: float = float("inf"), spare_views: bool = False
    ) -> None:
        """End one `unshard`. The model will use `reuse_distance` elements before it needs `shards` again."""
        self._users.subtract(shards)
        for shard in shards:
            if self._users[shard] or shard.state is not State.UNSHARDED:
                continue
            soon = reuse_distance < self._settings.max_reuse_distance
            if soon and self.gatherer.live_numel <= self._settings.max_live_parameters:
                self._kept.add(shard)
                self.gatherer.keep(shard)
            else:
                self.gatherer.release(shard, spare_views)

    def reshard_unused(self, kept_too: bool) -> None:
        """Release what was prefetched in vain and, with `kept_too`, what was kept for a reuse."""
        if kept_too:
            self._kept.clear()
        for shard in list(self.gatherer.live):
            if not self._users[shard] and shard not in self._kept:
                self.gatherer.release(shard)

    def is_in_use(self, shard: Shard) -> bool:
        return self._users[shard] > 0

    def _to_prefetch(self, upcoming: Iterable[Shard], needed: Sequence[Shard]) -> list[Shard]:
        """Look `prefetch_bucket_size` elements ahead, and take what fits within `max_live_parameters`."""
        reach = self._settings.prefetch_bucket_size
        room = self._settings.max_live_parameters - self.gatherer.live_numel - sum(s.numel for s in needed)
        ahead: dict[Shard, None] = {}
        for shard in upcoming:
            if (reach := reach - shard.numel) < 0:
                break
            if shard.state is State.SHARDED and shard not in needed and shard not in ahead:
                if (room := room - shard.numel) < 0:
                    break
                ahead[shard] = None
        return list(ahead)

    def _assert_same_gathers(self, place: str, shards: Sequence[Shard]) -> None:
        control.assert_ranks_agree(place, key=[self._positions[shard] for shard in shards])
