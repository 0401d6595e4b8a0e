"""A diagram says what its run did. `tests/browser/test_lessons.py` steps through them in a page."""

from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl
from zmoe_lab.course import bench, diagrams
from zmoe_lab.course.diagrams.exchange import _sources
from zmoe_lab.course.diagrams.slides import WIDTH


def shapes(diagram, number, tag):
    drawing = ElementTree.fromstring(f"<svg>{''.join(diagram.slides[number].shapes)}</svg>")
    for shape in drawing.iter("rect"):
        assert 0 <= float(shape.get("x")) <= WIDTH - float(shape.get("width"))
        assert 0 <= float(shape.get("y")) <= diagram.height - float(shape.get("height"))
    return drawing.findall(tag)


def texts(diagram, number):
    return [shape.text for shape in shapes(diagram, number, "text")]


def call(op, length):
    mine = torch.arange(float(length)) ** 2 + 100 * dist.get_rank()
    if op == "all_reduce":
        dist.all_reduce(result := mine.clone())
    else:
        result = torch.empty({"reduce_scatter": length // 2, "all_gather": length * 2}.get(op, length))
        getattr(dist, f"{op}_single")(result, mine)
    return mine, result


@pytest.mark.parametrize("op", ["all_reduce", "reduce_scatter", "all_gather", "all_to_all"])
def test_a_collectives_arrows_come_from_the_values_that_make_its_result(ranks, op):
    before, after = zip(*ranks(2, "cpu").run(call, op, 4), strict=True)
    for rank, result in enumerate(after):
        sums = [
            sum(before[r][i] for r, i in _sources(op, (rank, index), 4, 2)) for index in range(len(result))
        ]
        assert sums == result.tolist()
    values = [f"{value:.3g}" for tensor in (*before, *after) for value in tensor]
    assert texts(diagrams.collective(op, before, after), -1)[2:-4] == values


def train(stage):
    engine = bench.tiny_engine(stage, {"experts": 4, "ep_size": 2})
    with zl.trace(engine):
        bench.backward(engine)
        engine.step()
    return engine.memory()["device"]


@pytest.mark.parametrize("stage", [0, 3])
def test_holdings_are_the_engines_own_count(ranks, stage):
    run = ranks(2).run(train, stage)
    diagram = diagrams.holdings(run.trace)
    assert texts(diagram, 0)[1:6] == ["dense", "E0", "E1", "E2", "E3"]
    filled = [float(one.get("width")) for one in shapes(diagram, 0, "rect") if one.get("fill") != "none"]
    dense = float(shapes(diagram, 0, "rect")[0].get("width"))
    assert len(filled) == 2 * 3  # the dense part and two experts
    assert filled[0] == pytest.approx(dense / (2 if stage else 1), rel=0.02)
    assert f"{run[0].optimizer / 1000:.3g} kB" in texts(diagram, 2)


def train_wide():
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    config = {"train_micro_batch_size_per_gpu": 512, "optimizer": {"type": "AdamW"}}
    engine, *_ = zl.initialize(model=model, config=config)
    with zl.trace(engine):
        loss = engine(torch.ones(512, 256, device=engine.device)).mean()
        loss.item()
        engine.backward(loss)
        engine.step()


def test_the_queue_drains_while_the_host_waits(ranks):
    with pytest.raises(ValueError, match="never gets ahead"):
        diagrams.queue(ranks(2).run(train, 2).trace)
    diagram = diagrams.queue(ranks(2).run(train_wide).trace)
    assert texts(diagram, 2)[3] == "waits"
    assert [texts(diagram, number)[1] for number in (0, 4)] == [f"Kernels in the queue: {n}" for n in (1, 0)]


def test_a_token_that_finds_no_slot_is_dropped():
    scores = torch.tensor([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7]])
    output = torch.tensor([[1.0], [0.0], [1.0]])
    diagram = diagrams.token_path([(scores, output)] * 2, capacity=1)
    assert "(✗): b, e." in diagram.slides[2].caption
    assert [text for text in texts(diagram, -1) if len(text) == 1] == list("A0✗CD0✗F")
    with pytest.raises(ValueError, match="capacity=1 is wrong"):
        diagrams.token_path([(scores, output + 1)] * 2, capacity=1)


def test_gathers_follow_the_events():
    gather, release = (
        zl.events.ParameterGathered("<a>.weight", 8, False),
        zl.events.ParameterReleased("<a>.weight", 8),
    )
    diagram = diagrams.gathers([gather, release, gather], ranks=4)
    filled = [sum(one.get("fill") != "none" for one in shapes(diagram, n, "rect")) for n in range(4)]
    assert filled == [4, 16, 4, 16]
    assert "<a>" not in diagram._repr_html_()


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (lambda: diagrams.collective("reduce", [[1]], [[1]]), "Choose from"),
        (lambda: diagrams.collective("all_gather", [[1], [2]], [[1], [2]]), "not the sizes"),
        (lambda: diagrams.collective("all_reduce", [[1] * 99], [[1] * 99]), "1 to 8"),
        (lambda: diagrams.holdings(), "Give the trace"),
        (lambda: diagrams.queue("trace"), "Give the trace"),
        (lambda: diagrams.gathers([], 4), "have 0"),
    ],
)
def test_what_cannot_be_drawn_is_named(draw, words):
    with pytest.raises(ValueError, match=words):
        draw()
