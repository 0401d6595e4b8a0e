"""The table says what `lab` does."""

import gc

from tests.hardware.expected import LINES, PEAK_BYTES, names_for, raises
from zmoe_lab.device import current
from zmoe_lab.events import HostWaited


def outcomes():
    lab, seen, events = current(), {}, []
    unsubscribe = lab.hooks.subscribe(events.append)
    for line in LINES:
        names = names_for(line, lab.device)
        events.clear()
        refused = raises(line, names)
        waited = any(isinstance(event, HostWaited) for event in events)
        seen[line] = "raises" if refused else "waits" if waited else "goes on"
        lab.synchronize()
    unsubscribe()
    return seen


def test_waits(ranks):
    assert ranks(1).run(outcomes)[0] == LINES


def peak_of(workload):
    lab = current()
    gc.collect()
    before, _ = lab.allocated_bytes(), lab.take_peak_bytes()
    workload(lab.device)
    return lab.take_peak_bytes() - before


def test_peak_bytes(ranks):
    assert ranks(1).run(lambda: [peak_of(workload) for workload in PEAK_BYTES])[0] == [*PEAK_BYTES.values()]
