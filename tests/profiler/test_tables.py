import pytest
import torch

from tests.profiler.events import event, training_step, write
from zmoe_lab.tables import TraceError
from zmoe_lab.tracing.profiler import from_events, read_profiles


def rows(table, *columns):
    return [tuple(row) for row in table[list(columns)].values]


def test_a_step_fills_each_table():
    trace = from_events(training_step(), {"rank": 1, "world_size": 2})
    assert rows(trace.steps, "rank", "step", "start_us", "end_us") == [(1, 7, 0, 1000)]
    assert rows(trace.phases[:2], "phase", "start_us", "end_us", "device_start_us", "device_end_us") == [
        ("forward", 5, 305, 20, 222),
        ("backward", 400, 600, 470, 770),
    ]
    assert rows(trace.syncs, "step", "phase", "op", "stream", "start_us", "duration_us", "site", "code") == [
        (
            7,
            "forward",
            "cudaStreamSynchronize",
            "compute",
            38,
            186.5,
            "moe/gate.py:41",
            "aten::item in forward()",
        )
    ]
    assert rows(trace.transfers, "direction", "bytes", "blocking", "issue_us") == [("to_host", 4, True, 32)]
    assert rows(trace.kernels, "name", "stream", "issue_us", "end_us") == [("gemm", "compute", 10, 220)]
    assert rows(trace.collectives, "phase", "op", "numel", "bytes", "dtype", "issue_us", "end_us") == [
        ("backward", "all_reduce", 15, 60, "float32", 460, 770)
    ]
    assert {"scaling", "norms", "buckets", "routing"} <= trace.info.lacks.keys()
    assert not {"syncs", "collectives", "transfers"} & trace.info.lacks.keys()


def test_without_python_frames_the_site_is_the_operator():
    events = [one for one in training_step() if one["cat"] != "python_function"]
    assert from_events(events).syncs.site.tolist() == ["aten::item"]
    events.append(event("user_annotation", "gate", 1020, 250))
    assert from_events(events).syncs.site.tolist() == ["aten::item in gate"]


def test_a_wait_in_the_engines_own_code_is_marked():
    events = [*training_step(), event("python_function", "deepspeed/runtime/utils.py(5): norm", 1020, 250)]
    assert rows(from_events(events).syncs, "site", "by_engine") == [("deepspeed/runtime/utils.py:5", True)]


def test_micro_batches_are_counted_and_logging_is_no_forward_pass():
    names = ["aten::mm", "MmBackward0", "aten::mm", "MmBackward0", "aten::mean", "Optimizer.step#SGD.step"]
    events = [event("cpu_op", name, 10 * at, 5, **{"Sequence number": 1}) for at, name in enumerate(names)]
    assert rows(from_events(events).phases, "micro", "phase") == [
        (0, "forward"), (0, "backward"), (1, "forward"), (1, "backward"), (1, "step"),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "group", "expected"),
    [
        ("_allgather_base", {"Process Group Ranks": "[0, 2]"}, ("all_gather", 8, 16, "0,2")),
        ("_reduce_scatter_base", {"Process Group Name": "5"}, ("reduce_scatter", 4, 8, "0,1")),
        (
            "all_to_allv",
            {
                "Process Group Ranks": "[0, ..., 6]",
                "Global rank start": 0,
                "Global rank stride": 3,
                "Group size": 3,
            },
            ("all_to_all", 4, 8, "0,3,6"),
        ),
    ],
)
def test_sizes_and_groups_come_from_the_kernels_record(name, group, expected):
    record = {"Collective name": name, "In msg nelems": 4, "Out msg nelems": 8, "dtype": "BFloat16", **group}
    kernel = event("kernel", "ncclDevKernel_Generic", 0, 5, **record)
    trace = from_events([kernel], {"pg_config": [{"pg_name": "5", "ranks": [0, 1]}]})
    assert rows(trace.collectives, "op", "numel", "bytes", "group_ranks") == [expected]


def test_ranks_come_from_the_contents_and_other_files_are_passed_over(tmp_path):
    write(tmp_path / "rank0.json", training_step(), rank=2, world_size=4)
    write(tmp_path / "rank1.json.gz", training_step(pid=101), rank=0, world_size=4)
    (tmp_path / "ds_config.json").write_text('{"train_batch_size": 8}')
    trace = read_profiles(tmp_path)
    assert trace.syncs["rank"].tolist() == trace.info.ranks == [0, 2]
    assert trace.info.notes[0].startswith("Missing ranks: 1, 3.")
    assert trace.info.notes[1].startswith("Skipped: ds_config.json")


def test_windows_of_one_process_share_a_clock(tmp_path):
    write(tmp_path / "a.json", training_step(17, at=6000))
    write(tmp_path / "b.json", training_step(7, at=1000))
    write(tmp_path / "c.json", training_step(7, pid=101))
    assert rows(read_profiles(tmp_path).syncs, "rank", "step", "start_us", "duration_us") == [
        (0, 7, 38, 186.5), (0, 17, 5038, 186.5), (1, 7, 38, 186.5),
    ]  # fmt: skip


@pytest.mark.parametrize(("other", "words"), [((0, 2), "both rank 0"), ((1, 4), "different jobs")])
def test_two_jobs_in_one_folder_are_not_mixed(tmp_path, other, words):
    write(tmp_path / "a.json", training_step(), rank=0, world_size=2)
    write(tmp_path / "b.json", training_step(at=9000, pid=200), rank=other[0], world_size=other[1])
    with pytest.raises(TraceError, match=words):
        read_profiles(tmp_path)


def test_a_profile_from_the_installed_torch_opens(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1)
    handler = torch.profiler.tensorboard_trace_handler(str(tmp_path), use_gzip=True)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, schedule=schedule, on_trace_ready=handler) as profiler:
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            profiler.step()
    trace = read_profiles(tmp_path)
    assert rows(trace.phases, "step", "phase") == [
        (step, phase) for step in (1, 2) for phase in ("forward", "backward", "step")
    ]
    assert "no GPU activity" in trace.info.lacks["syncs"]
