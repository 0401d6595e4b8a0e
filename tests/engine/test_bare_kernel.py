"""One rank with no launcher, in a kernel that has already used autograd."""

from tests.kernels import running_kernel

START = """
import time, torch, zmoe_lab as zl
torch.ones(1, requires_grad=True).sum().backward()
model = zl.models.GPT(zl.models.GPTConfig(width=16, experts=2))
config = {"optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 2, "reduce_bucket_size": 2000}}
engine = zl.initialize(model=model, config=config, device="lab")[0]
batch = torch.randint(128, (2, 9)).to(engine.device)
recording = zl.trace(engine)

def step():
    engine.backward(engine(batch))
    engine.step()

step()
"""
STUCK = """
def dawdle(grad):
    print("in backward", flush=True)
    for _ in range(6000):
        time.sleep(0.01)
        grad + 1

with model.norm.weight.register_hook(dawdle):
    step()
"""
CARRY_ON = """
step()
recording.stop()
assert engine.global_steps == 2
assert sorted(set(recording.norms.step)) == [0, 1] and len(recording.buckets) > 4
assert not [finding for finding in zl.diagnose(recording).findings if finding.severity == "error"]
"""


def test_train_trace_and_survive_an_interrupt_in_backward():
    with running_kernel() as (manager, client):

        def run(code, on_output=lambda message: None):
            return client.execute_interactive(code, timeout=120, output_hook=on_output)["content"]

        def interrupt_once_stuck(message):
            if "in backward" in message["content"].get("text", ""):
                manager.interrupt_kernel()

        assert run(START).get("traceback") is None
        assert run(STUCK, interrupt_once_stuck)["ename"] == "KeyboardInterrupt"
        assert run(CARRY_ON).get("traceback") is None
