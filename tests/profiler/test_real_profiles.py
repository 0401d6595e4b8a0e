import re

import pandas as pd
import pytest

from tests.profiler import real, replay
from zmoe_lab.tracing.profiler import read_profiles

pytestmark = real.needed

# What the counting script leaves out: the `hipMemcpyWithStream` calls, and the copy that ROCm calls DtoD.
BLOCKING_COPY_US = {
    "tracelens_mi300_qwen.json.gz": [34.233],
    "tracelens_mi300_sglang_decode.json.gz": [463063.75],
}
MISNAMED_COPIES = {"tracelens_mi300_qwen.json.gz": 1}


@pytest.mark.parametrize("name", real.FILES)
def test_counts(name):
    expected = pd.read_csv(real.FOLDER / "EXPECTED.tsv", sep="\t", index_col="file").loc[name]
    trace = read_profiles(real.FOLDER / name)
    waits = trace.syncs[trace.syncs.op.str.endswith("Synchronize")]
    items = re.search(r"aten::item: (\d+)", " ".join(trace.info.notes))
    assert {
        "rank": trace.info.ranks[0],
        "world_size": trace.info.world_size or 0,
        "kernels": len(trace.kernels) + len(trace.collectives),
        "nccl_kernels": len(trace.collectives),
        "dtoh_memcpy": (trace.transfers.direction == "to_host").sum() - MISNAMED_COPIES.get(name, 0),
        "blocking_calls": len(waits),
        "blocking_us": round(waits.duration_us.sum(), 3),
        **{
            f"{kind.lower()}_sync": waits.op.str.contains(kind).sum()
            for kind in ("Stream", "Device", "Event")
        },
        "aten_item": int(items[1]) if items else 0,
    } == expected.fillna(0).to_dict()
    assert trace.syncs.drop(waits.index).duration_us.tolist() == BLOCKING_COPY_US.get(name, [])
    assert (trace.syncs.site != "").all()
    assert (trace.collectives.op != "unknown").all()
    assert (trace.collectives.bytes > 0).all()


def test_folders():
    assert read_profiles(real.FOLDER / "hta_2of128").info.notes[0].startswith("Missing ranks: 2-127.")
    trace = read_profiles(real.FOLDER / "param_dlrm_8rank")
    assert trace.info.ranks == list(range(8))
    assert trace.collectives.groupby("rank").op.agg(tuple).nunique() == 1


def test_the_same_item_has_the_same_site_on_nvidia_and_amd():
    for name in ("tracelens_h100_qwen.json.gz", "tracelens_mi300_qwen.json.gz"):
        sites = read_profiles(real.FOLDER / name).syncs.site
        assert sites[1] == "transformers/modeling_attn_mask_utils.py:243"


def test_the_queue_model_gives_the_host_wait_within_a_fifth():
    judged = {}
    for name in real.FILES:
        profile = replay.load(real.FOLDER / name)
        measured = replay.measured_wait(profile)
        if "sglang" in name:  # its one wait is for work of which the file holds neither launch nor kernel
            (wait,) = filter(replay.blocks, profile.calls)
            assert sum(work.duration for work in profile.work if work.start < wait.end) < measured / 1000
        elif measured > 1000:
            judged[name] = replay.modelled_wait(profile) / measured
    assert len(judged) == 8
    assert judged == pytest.approx(dict.fromkeys(judged, 1.0), abs=0.2)
