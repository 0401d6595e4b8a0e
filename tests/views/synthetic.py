"""Made-up traces of any size, whose right answers are known."""

from collections import defaultdict

import numpy as np
import pandas as pd

from zmoe_lab.device.clock import Clock
from zmoe_lab.tables.data import RunInfo, TraceData

GATE, LOG, NORM = "/src/model/gate.py:41", "/src/train.py:17", "/src/engine/norm.py:30"
CAPACITY = 40_000


def joined(ranks):
    return ",".join(map(str, ranks))


def synthetic(
    ranks=4,
    ep=2,
    layers=4,
    steps=6,
    micros=2,
    kernels=6,
    expert_ratio=1.0,
    norm_ratio=1.0,
    gate_sync=True,
    name="blocks",
):
    """`ep=None` is a dense model. On each rank a layer has three dense parameters and two experts."""
    parts = defaultdict(list)
    for rank in range(ranks):
        parameters = _parameters(rank, ranks, ep, layers, name)
        first = defaultdict(list)
        length = _one_step(first, rank, ranks, ep, layers, micros, kernels, gate_sync, parameters, name)
        parts["parameters"].append(pd.DataFrame(parameters))
        for table, rows in first.items():
            frame = pd.DataFrame(rows).assign(rank=rank)
            frame = frame.loc[frame.index.tolist() * steps].assign(step=np.repeat(range(steps), len(frame)))
            for column in frame.columns[frame.columns.str.endswith("_us") & (frame.columns != "duration_us")]:
                frame[column] = frame[column].to_numpy() + frame.step.to_numpy() * length
            parts[table].append(frame)
    tables = {table: pd.concat(frames, ignore_index=True) for table, frames in parts.items()}
    tables["steps"]["loss"] = 2 + 2 * np.exp(-tables["steps"].step / 4)

    norms = tables["norms"]
    norms[["dense_sq", "expert_sq"]] = norms[["dense_sq", "expert_sq"]].div(1 + norms.step, axis="index")
    true = np.sqrt((norms.dense_sq + norms.expert_sq).groupby(norms.step).transform("sum"))
    norms["true"], norms["reported"] = true, true * norm_ratio
    norms["clip_factor"] = np.minimum(1, norms.limit / norms.reported)

    scaling = (
        tables["parameters"].drop_duplicates("parameter").merge(pd.DataFrame({"step": range(steps)}), "cross")
    )
    ratio, expected = np.where(scaling.kind == "expert", expert_ratio, 1.0), 1 / (ranks * micros)
    tables["scaling"] = scaling.assign(
        micro_batches=micros,
        seed=1.0,
        loss_scale=1.0,
        expected=expected,
        measured=ratio * expected,
        ratio=ratio,
        residual=0.0,
    )
    if ep:
        routing = tables["routing"]
        noise = np.random.default_rng(0).integers(-6, 7, len(routing))
        routing["routed"] = 32 + noise + np.where(routing.expert == 1, 60, -8) // (1 + routing.step // 3)
        routing["kept"] = routing.routed.clip(upper=40)
        routing["dropped"] = routing.routed - routing.kept
    info = RunInfo(
        device="lab",
        hardware="made up",
        clock="modelled",
        world_size=ranks,
        ranks=list(range(ranks)),
        stage=2,
        ep_size=ep,
        accumulation_steps=micros,
        dtype="float32",
        offload_optimizer=True,
        overlap_comm=True,
    )
    return TraceData(info, tables)


def _parameters(rank, ranks, ep, layers, name):
    rows = []
    for layer in range(layers):
        shapes = [
            ("attention.qkv.weight", 12288, "dense"),
            ("attention.out.weight", 4096, "dense"),
            ("norm.bias", 64, "dense"),
        ]
        shapes += (
            [(f"moe.experts.{2 * (rank % ep) + e}.weight", 16384, "expert") for e in range(2)] if ep else []
        )
        for suffix, numel, kind in shapes:
            holders = list(range(ranks) if kind == "dense" else range(rank % ep, ranks, ep))
            chunk, place = -(-numel // len(holders)), holders.index(rank)
            rows.append(
                {
                    "rank": rank,
                    "parameter": f"{name}.{layer}.{suffix}",
                    "kind": kind,
                    "numel": numel,
                    "dtype": "float32",
                    "trainable": True,
                    "holders": joined(holders),
                    "start": place * chunk,
                    "stop": min(numel, (place + 1) * chunk),
                    "layer": layer,
                }
            )
    return rows


def _one_step(rows, rank, ranks, ep, layers, micros, kernels, gate_sync, parameters, name):
    clock, now = Clock(5), {}
    numel = sum(parameter["numel"] for parameter in parameters)

    def launch(table, lane, duration, after=0.0, **more):
        clock.spend(10)
        start, end = clock.launch(lane, duration, after)
        rows[table].append(dict(now, stream=lane, issue_us=clock.now_us, start_us=start, end_us=end, **more))
        return start, end

    def compute(duration=30):
        for _ in range(kernels):
            launch("kernels", "compute", duration, name="mm")

    def talk(op, group, members, size, label=""):
        facts = {
            "op": op,
            "group": group,
            "group_ranks": joined(members),
            "label": label,
            "numel": size,
            "bytes": 4 * size,
        }
        return launch("collectives", "comm", 20 + size / 250, clock.end_us("compute"), device="lab", **facts)

    def wait(site, code, stream="compute"):
        facts = {"op": "item", "stream": stream, "site": site, "code": code, "by_engine": site == NORM}
        rows["syncs"].append(dict(now, start_us=clock.now_us, duration_us=clock.wait(stream), **facts))
        clock.spend(60)

    def read_memory(activations):
        rows["memory"].append(
            dict(
                now,
                time_us=clock.now_us,
                place="device",
                parameters=4 * numel,
                gradients=0,
                optimizer=0,
                buffers=4 * CAPACITY,
                activations=activations,
                peak=4 * numel + 4 * CAPACITY + activations + 90_000,
            )
        )
        shard = 4 * sum(parameter["stop"] - parameter["start"] for parameter in parameters)
        host = {
            "parameters": 0,
            "gradients": shard,
            "optimizer": 3 * shard,
            "buffers": 0,
            "activations": 0,
            "peak": -1,
        }
        rows["memory"].append(dict(now, time_us=clock.now_us, place="host", **host))

    def flush(kind, reason):
        members = waiting.pop(kind)
        size, number = sum(member["numel"] for member in members), members[0]["bucket"]
        start, end = talk("reduce_scatter", kind, members[0]["holders"].split(","), size, f"bucket {number}")
        launch("transfers", "copy", size / 2000, end, direction="to_host", bytes=4 * size // ranks)
        rows["buckets"].append(
            dict(
                now,
                bucket=number,
                kind=kind,
                reason=reason,
                members="\n".join(member["parameter"] for member in members),
                numel=size,
                capacity=CAPACITY,
                bytes=4 * size,
                op="reduce_scatter",
                group_ranks=members[0]["holders"],
                flush_us=clock.now_us,
                start_us=start,
                end_us=end,
            )
        )

    def finish(start):
        rows["phases"].append(dict(now, start_us=start, end_us=clock.now_us))

    for micro in range(micros):
        now, start = {"micro": micro, "phase": "forward"}, clock.now_us
        for layer in range(layers):
            compute()
            if ep and gate_sync:
                wait(GATE, 'exp_counts = exp_counts.to("cpu")')
            for expert in range(2 * ep if ep else 0):
                rows["routing"].append(
                    dict(
                        now,
                        layer=f"{name}.{layer}.moe",
                        expert=expert,
                        expert_rank=rank // ep * ep + expert // 2,
                        tokens=128,
                        k=1,
                        capacity=40,
                        token_bytes=256,
                        training=True,
                    )
                )
            read_memory(300_000 * (layer + 1))
        finish(start)
        now, start, waiting, buckets = {"micro": micro, "phase": "backward"}, clock.now_us, {}, 0
        for parameter in reversed(parameters):
            compute(14)
            kind = parameter["kind"]
            if sum(member["numel"] for member in waiting.get(kind, [])) + parameter["numel"] > CAPACITY:
                flush(kind, "full")
                read_memory(300_000 * parameter["layer"])
            number = waiting[kind][0]["bucket"] if kind in waiting else (buckets := buckets + 1) - 1
            waiting.setdefault(kind, []).append(dict(parameter, bucket=number))
            rows["fills"].append(dict(now, **waiting[kind][-1], time_us=clock.end_us("compute")))
        for kind in list(waiting):
            flush(kind, "end of backward")
        finish(start)
    now, start = {"micro": micros - 1, "phase": "step"}, clock.now_us
    talk("all_reduce", "world", range(ranks), 1, "norm")
    wait(NORM, "norm = total.sqrt().item()", "comm")
    rows["kernels"].append(
        {"name": "CPUAdam", "stream": "host", "start_us": clock.now_us, "end_us": clock.now_us + 400}
    )
    clock.spend(400)
    launch("transfers", "copy", 80, direction="to_device", bytes=4 * numel // ranks)
    read_memory(0)
    finish(start)
    wait(LOG, "print(loss.item())", "copy")
    rows["steps"].append({"start_us": 0.0, "end_us": clock.now_us, "lr": 1e-3, "loss_scale": 1.0})
    rows["norms"].append(
        {
            "dense_sq": 1.0 + rank % 3,
            "expert_sq": 0.5 + rank % 2 if ep else 0.0,
            "dense_copies": 1,
            "expert_copies": 1,
            "device": "cpu",
            "limit": 1.5,
        }
    )
    return clock.now_us
