"""The first reading has the engine's parity, holds what it says it holds, and runs as documented."""

import ast
import gc
import io
import re
import subprocess
import sys
from argparse import Namespace
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zmoe_lab as zl
from tests.engine import harness, reference
from tests.engine.reference import EXPERTS, VOCABULARY, WIDTH
from zmoe_lab import device

SOURCE = Path(find_spec("zmoe_lab.first_reading").origin).read_text()
STEPS, ACCUMULATION = 2, 3


class Plain(nn.Sequential):
    """The first reading's model in one process, with a layer that routes one token at a time."""

    def __init__(self):
        expert = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))
        layers = [reference.PlainMoE(WIDTH, expert, EXPERTS, k=1, drop_tokens=False) for _ in range(2)]
        super().__init__(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens):
        embed, *layers, head = self
        x = embed(tokens[:-1])
        for layer in layers:
            x = x + layer(x)[0]
        return nn.functional.cross_entropy(head(x), tokens[1:])


SCENARIO = harness.Scenario({"gradient_accumulation_steps": ACCUMULATION}, None, Plain, steps=STEPS)


@contextmanager
def private_copy(source=SOURCE, **constants):
    """The file as a module of its own, so that no patch, tensor or process group stays on shared ranks."""
    module, groups, shards = ModuleType("first_reading"), [], []
    exec(source, vars(module))

    def new_groups(ranks):
        own, every = dist.new_subgroups_by_enumeration(ranks)
        groups.append(own)
        return own, every

    class Shard(module.Shard):
        def __init__(self, *args):
            super().__init__(*args)
            shards.append(self)

    module.dist = SimpleNamespace(**vars(dist) | {"new_subgroups_by_enumeration": new_groups})
    vars(module).update(Shard=Shard, STEPS=STEPS, ACCUMULATION_STEPS=ACCUMULATION, **constants)
    try:
        yield module
    finally:
        for shard in shards:
            vars(shard).clear()  # a parameter's hooks point back at it, in a cycle that `gc` cannot see
        for group in groups:
            dist.destroy_process_group(group)


def own_names(ep):
    """The reference's names for this rank's parameters, in the order in which the file shards them."""
    own = [str(e) for e in torch.arange(EXPERTS).view(ep, -1)[dist.get_rank() % ep].tolist()]
    names = [name for name in Plain().state_dict() if "experts" not in name or name.split(".")[2] in own]
    return sorted(names, key=lambda name: (name[0], "experts" in name))


def pieces(shards, attribute):
    """In the form that `harness.assemble` takes."""
    found = {}
    for name, shard in shards.items():
        piece, numel = getattr(shard, attribute).to("cpu", copy=True), shard.param.numel()
        start = min(shard.dp_group.rank() * len(piece) if shard.stage else 0, numel)
        found[name] = shard.param.shape, start, piece, min(start + len(piece), numel)
    return found


def train(source, args):
    """Runs the file's own `train` on the reference's weights and data, and records every step."""
    sizes = {"VOCABULARY": VOCABULARY, "WIDTH": WIDTH}
    rates = {"LEARNING_RATE": harness.LR, "WEIGHT_DECAY": harness.DECAY, "MAX_NORM": harness.CLIP}
    weights, names, shards, steps = reference.distinct_weights(Plain()), own_names(args.ep), {}, []
    batches = (reference.batch(dist.get_rank(), s, m) for s in range(STEPS) for m in range(ACCUMULATION))

    def make_shard(owner, param, *rest):
        name = names[len(shards)]
        param.detach().copy_(weights[name])
        shards[name] = real.Shard(owner, param, *rest)
        return shards[name]

    def global_norm(*args):
        event = SimpleNamespace(norm=real.global_norm(*args), loss_scale=1)
        steps.append({"event": event, "grads": pieces(shards, "grad"), "before": pieces(shards, "master")})
        return event.norm

    def step(*args):
        real.step(*args)
        steps[-1]["after"] = pieces(shards, "master")

    with private_copy(source, **sizes, **rates) as module, redirect_stdout(io.StringIO()):
        real = SimpleNamespace(**vars(module))
        vars(module).update(
            Shard=make_shard, global_norm=global_norm, step=step, micro_batch=batches.__next__
        )
        module.train(args, device.current().device)
    return {"steps": steps}


def check(pool, stage, ep, offload, source=SOURCE):
    results = pool.run(train, source, Namespace(stage=stage, ep=ep, offload=offload))
    harness.assert_parity(SCENARIO, list(results))


@pytest.mark.parametrize("offload", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("stage", range(4))
def test_parity(ranks, stage, offload):
    """Offload runs on `lab`, where the host and the device differ and a missing copy raises."""
    check(ranks(4) if offload else ranks(4, device="cpu"), stage, 2, offload)


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize(
    ("world", "ep"), [(2, 2), *(pytest.param(4, ep, marks=pytest.mark.exhaustive) for ep in (1, 4))]
)
def test_parity_in_other_layouts(ranks, world, ep, stage):
    """On 4 ranks with ep 2, mistaking the size of one group for the other's changes nothing."""
    check(ranks(world, device="cpu"), stage, ep, offload=False)


FAULTS = {  # the stage, the right code, the wrong code, and what the failure says
    "expert divisor": (2, "(dist.get_world_size() *", "(self.dp_group.size() *", r"gradient of 1\.experts"),
    "norm counts replicas": (0, " / shard.copies", "", "the norm at step 0"),
    "lost micro-batch": (2, "self.grad = self.grad + ", "self.grad = ", "the gradient of"),
    "no clipping": (1, ".mul_(factor)", "", "the update of"),
    "stale weights": (1, "stage in (1, 2)", "False", "the gradient of .* at step 1"),
    "no second gather": (3, "output.register_hook(lambda _: self.unshard())", "", "storage"),
    "no copy to the host": (2, "grad.to(self.master.device)", "grad", "device"),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", FAULTS)
def test_the_parity_check_can_fail(ranks, fault):
    stage, right, wrong, words = FAULTS[fault]
    assert SOURCE.count(right) == 1
    with pytest.raises((AssertionError, zl.RankError), match=words):
        check(ranks(4), stage, 2, offload=True, source=SOURCE.replace(right, wrong))


def measure(stage, offload):
    """The most bytes that `lab` held during the last step's micro-batches, and what the file printed."""
    peaks = []

    def step(*args):
        peaks.append(torch.lab.max_memory_allocated() - before)
        real_step(*args)
        torch.lab.reset_peak_memory_stats()

    gc.collect()  # the models of earlier tests
    before = torch.lab.memory_allocated()
    with private_copy(TOKENS=4) as module, redirect_stdout(io.StringIO()) as output:
        real_step, module.step, module.ACCUMULATION_STEPS = module.step, step, 1
        module.train(Namespace(stage=stage, ep=2, offload=offload), device.current().device)
    return peaks[-1], output.getvalue()


def printed_bytes(output):
    return [int(number.replace(",", "")) for number in re.findall(r"([\d,]+) bytes", output)]


@pytest.mark.parametrize(("stage", "offload"), [(0, False), (1, False), (2, False), (3, False), (3, True)])
def test_each_stage_frees_what_it_says(ranks, stage, offload):
    peak, output = ranks(4).run(measure, stage, offload)[0]
    # A rank has two of the four experts in both layers. Two ranks share an expert, and four the rest.
    experts, dense = 2 * 2 * (2 * 64 * 128 + 128 + 64), 2 * 50 * 64 + 50 + 2 * 4 * 64
    unsharded, sharded = 4 * (experts + dense), 4 * (experts / 2 + dense / 4)
    weights, grads, masters = (sharded if stage >= first else unsharded for first in (3, 2, 1))
    assert printed_bytes(output) == pytest.approx([weights, grads, 3 * masters], rel=0.001)
    row = " | ".join(f"{nbytes / 1000:.0f} kB" for nbytes in reversed(printed_bytes(output)))
    assert f"| {stage} | {row} |" in (Path(zl.__file__).parents[1] / "docs" / "architecture.md").read_text()

    on_device = weights if offload else weights + grads + 3 * masters
    # On top come one weight, its gradient, that gradient's copies on the way out, and the activations.
    # Keeping all weights or all gradients unsharded would add nine times the largest weight.
    largest_weight = 4 * 64 * 128
    assert on_device <= peak <= on_device + 6 * largest_weight


def test_it_is_short_and_imports_nothing_of_ours():
    nodes = list(ast.walk(ast.parse(SOURCE)))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += ["." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {name.partition(".")[0] for name in imported} <= {"torch", *sys.stdlib_module_names}
    assert len(SOURCE.splitlines()) <= 230


@pytest.mark.exhaustive
def test_the_documented_command_learns():
    arguments = re.search(r"^    python (.*)", SOURCE, re.MULTILINE)[1].split()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "first_reading.py" not in done.stderr, "a student should see no warning"
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert losses[-1] < losses[0] / 10
    assert len(printed_bytes(done.stdout)) == 3
