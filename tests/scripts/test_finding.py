"""Whatever way a script trains, its model is found and traced from the first step."""

import pytest

import zmoe_lab as zl
from tests.peers import deepspeed_path

slow = pytest.mark.exhaustive
NET = {"body.weight", "body.bias", "head.weight", "head.bias"}
JOIN = "dist.init_process_group('gloo')\n"
LOOP = "\nwhile True: step(model, optimizer)"
ENGINE = """
config = {"train_micro_batch_size_per_gpu": 4, "optimizer": {"type": "Adam", "params": {"torch_adam": True}}}
config |= {"zero_optimization": {"stage": 2}, "gradient_accumulation_steps": 2}
net = Net()
engine, *_ = deepspeed.initialize(model=net, model_parameters=net.parameters(), config=config)
while True:
    engine.backward(engine(batch()).square().mean())
    engine.step()
"""


def case(name, source, ranks=1, framework="pytorch", parameters=NET, marks=slow):
    return pytest.param(source, ranks, framework, parameters, id=name, marks=marks)


CASES = [
    case(
        "a trial pass and an evaluation, then DDP around a model that has its optimizer",
        """
        net = Net(); optimizer = adam(net)
        net(batch())
        dist.init_process_group("gloo")
        with torch.no_grad(): net(batch())
        model = DDP(net)
        while True: step(model, optimizer)
        """,
        2, "ddp", marks=(),
    ),
    case(
        "a teacher that is called first, and parts that are called one by one",
        """
        teacher, net = nn.Linear(4, 2), Net()
        optimizer = adam(net)
        while True: step(lambda x: teacher(x).detach() - net.head(net.body(x)), optimizer)
        """,
        marks=(),
    ),
    case("our engine", "import zmoe_lab as deepspeed" + ENGINE, 2, "zmoe_lab", marks=()),
    case(
        "FSDP2 after an evaluation",
        """
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo")
        model = Net(); fully_shard(model.body); fully_shard(model)
        optimizer = adam(model)
        with torch.no_grad(): model(batch())
        while True: step(model, optimizer)
        """,
        2, "fsdp2",
    ),
    case(
        "two modules with one optimizer",
        """
        first, second = nn.Linear(4, 8), nn.Linear(8, 2)
        optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()])
        while True: step(lambda x: second(first(x)), optimizer)
        """,
        parameters={"Linear0.weight", "Linear0.bias", "Linear1.weight", "Linear1.bias"},
    ),
    case(
        "two optimizers",
        "model = Net(); both = adam(model.body), adam(model.head)\nwhile True: step(model, *both)",
        parameters={"body.weight", "body.bias"},  # the larger one is followed
    ),
    case("a replaced optimizer", "model = Net(); old = adam(model); optimizer = adam(model)" + LOOP),
    case(
        "a copy for averaging",
        "model = Net(); optimizer = adam(model); pair = nn.ModuleList([model, Net()])" + LOOP,
    ),
    *(
        case(
            f"the dummy step of a distributed checkpoint, {name}",
            "from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict\n"
            f"model = Net(); optimizer = adam(model); {before}get_optimizer_state_dict(model, optimizer)"
            + LOOP,
        )
        for name, before in (("at the start", ""), ("after a trial pass", "model(batch()); "))
    ),
    case("a model in eval mode", "model = Net().eval(); optimizer = adam(model)" + LOOP),
    case(
        "a compiled model",
        JOIN + "model = torch.compile(DDP(Net()), backend='eager'); optimizer = adam(model)" + LOOP, 2, "ddp",
    ),
    case(
        "LoRA",
        """
        import peft
        config = peft.LoraConfig(r=2, target_modules=["body"], init_lora_weights=False)
        model = peft.get_peft_model(Net(), config)
        optimizer = adam(model)
        while True: step(model, optimizer)
        """,
        parameters={f"base_model.model.body.lora_{side}.default.weight" for side in "AB"},
    ),
    case(
        "Accelerate",
        """
        from accelerate import Accelerator
        accelerator, net = Accelerator(cpu=True), Net()
        model, optimizer = accelerator.prepare(net, adam(net))
        while True: step(model, optimizer)
        """,
        2, "ddp",
    ),
    case(
        "Lightning",
        """
        import lightning
        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 2)
            def training_step(self, x): return self.head(self.body(x)).square().mean()
            def configure_optimizers(self): return adam(self)
        loader = torch.utils.data.DataLoader(torch.randn(64, 4), 4)
        options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        lightning.Trainer(accelerator="cpu", devices=2, max_epochs=-1, **options).fit(Task(), loader)
        """,
        2, "ddp",
    ),
    case(
        "DeepSpeed",
        "from tests.peers import import_deepspeed; deepspeed = import_deepspeed()" + ENGINE, 2, "deepspeed",
        marks=pytest.mark.peer,
    ),
]  # fmt: skip


@pytest.mark.parametrize(("source", "ranks", "framework", "parameters"), CASES)
def test_the_first_steps_are_traced_and_pass(script, source, ranks, framework, parameters):
    if framework == "deepspeed":
        deepspeed_path()
    trace = zl.run_script(script(source), ranks=ranks, device="cpu", steps=3).trace
    report = zl.diagnose(trace)
    assert (trace.info.source, trace.info.ranks) == (framework, list(range(ranks)))
    assert sorted(trace.steps["step"]) == sorted([0, 1, 2] * ranks)
    assert set(trace.phases.loc[trace.phases["step"] == 0, "phase"]) == {"forward", "backward", "step"}
    assert set(trace.scaling["step"]) == {0, 1, 2}
    assert set(report.coverage.checked) == parameters
    assert set(trace.endings["how"]) == {"stopped"}
    assert not report.errors


@slow
def test_an_optimizer_that_holds_replaced_parameters_is_an_error(script):
    source = "import copy; net = Net(); optimizer = adam(net); model = copy.deepcopy(net)" + LOOP
    trace = zl.run_script(script(source), device="cpu", steps=3).trace
    assert zl.diagnose(trace).errors[0].check == "no_gradient"


@slow
def test_of_two_models_the_first_is_traced_and_the_other_is_owned_up_to(script):
    source = """
        first, second = Net(), nn.Linear(4, 1)
        optimizers = adam(first), torch.optim.SGD(second.parameters())
        while True: step(first, optimizers[0]); step(second, optimizers[1])
    """
    report = zl.diagnose(zl.run_script(script(source), device="cpu", steps=3).trace)
    assert (set(report.coverage.checked), report.errors) == (NET, [])
    assert report.notes == ["The script also steps another optimizer (SGD), which is not checked."]


@slow
def test_a_leftover_optimizer_gives_way_to_the_one_that_steps(script):
    source = "model = Net(); optimizer = torch.optim.SGD(model.parameters()); spare = adam(model)" + LOOP
    trace = zl.run_script(script(source), device="cpu", steps=3).trace
    assert (trace.info.optimizer, len(trace.steps)) == ("SGD", 3)


@slow
def test_a_compiled_step_is_traced_and_stopped(script):
    source = """
        model = Net(); optimizer = adam(model)
        forward = torch.compile(lambda x: model(x), backend="eager")
        while True: step(forward, optimizer)
    """
    trace = zl.run_script(script(source), device="cpu", steps=3).trace
    report = zl.diagnose(trace)
    assert (len(trace.steps), set(report.coverage.checked), report.errors) == (3, NET, [])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (
            """
            from torch.distributed.fsdp import FullyShardedDataParallel
            dist.init_process_group("gloo")
            model = FullyShardedDataParallel(Net(), device_id=torch.device("cpu"))
            optimizer = adam(model)
            while True: step(model, optimizer); print("stepped")
            """,
            "cannot follow FSDP1",
        ),
        (
            """
            weight = torch.ones(4, 2, requires_grad=True); optimizer = torch.optim.SGD([weight])
            while True: step(lambda x: x @ weight, optimizer); print("stepped")
            """,
            "SGD holds no parameter of any nn.Module",
        ),
    ],
    ids=["FSDP1", "bare tensors"],
)
@slow
def test_what_cannot_be_traced_still_trains_and_stops(script, command, source, words):
    code, printed = command(f"--device cpu --steps 3 {script(source)}")
    assert (code, printed.count("stepped")) == (2, 2)
    assert words in printed


@slow
def test_trainer_with_a_trace_callback_of_its_own(script, tmp_path):
    source = """
        import zmoe_lab as zl
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (64, 8))]
        config = GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2)
        arguments = TrainingArguments(
            "out", max_steps=100, per_device_train_batch_size=2, gradient_accumulation_steps=2, use_cpu=True,
            report_to=[], disable_tqdm=True,
        )
        callbacks = [zl.TraceCallback("own", steps=2)]
        Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows, callbacks=callbacks).train()
    """
    trace = zl.run_script(script(source), ranks=2, device="cpu", steps=3).trace
    own = zl.load_trace("own")
    assert (len(trace.steps), len(own.steps)) == (6, 4)
    assert list(own.steps["loss"]) == list(trace.steps.query("step < 2")["loss"])
    assert not zl.diagnose(trace).errors + zl.diagnose(own).errors
    assert (tmp_path / "own" / "report.html").exists()
