"""Two cases on the releases of DeepSpeed that had and mended them."""

import subprocess
from pathlib import Path

import pytest

import zmoe_lab as zl
from tests.peers import peers_folder
from zmoe_lab.cases import releases


@pytest.fixture
def on_deepspeed(monkeypatch):
    monkeypatch.setenv("ZMOE_PEERS", str(peers_folder()))
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")  # as for a user who runs DeepSpeed on a laptop
    return lambda name: zl.cases.run(name, engine="deepspeed")


@pytest.mark.peer
def test_5220(on_deepspeed):
    result = on_deepspeed("5220")
    assert (result.broken.info.source_version, result.fixed.info.source_version) == ("0.13.4", "0.13.5")
    assert "No backend type associated with device type cpu" in result.error
    assert "_average_expert_grad_norms" in result.error
    assert zl.diagnose(result.broken).findings[0].check == "placement"
    losses = result.fixed.steps.groupby("step")["loss"].mean()
    assert losses.iloc[-1] < losses.iloc[0]
    assert not zl.diagnose(result.fixed).errors


@pytest.mark.peer
def test_5578(on_deepspeed):
    result = on_deepspeed("5578")
    assert (result.broken.info.source_version, result.fixed.info.source_version) == ("0.14.5", "0.15.0")
    broken, fixed = (
        one.syncs[one.syncs["code"].str.contains("exp_counts")] for one in (result.broken, result.fixed)
    )
    assert set(broken.groupby(["rank", "step"]).size()) == {2}  # once in each layer
    assert broken["site"].str.contains("sharded_moe.py").all()
    assert fixed.empty
    assert result.broken.steps["loss"].tolist() == result.fixed.steps["loss"].tolist()
    for trace, named in ((result.broken, True), (result.fixed, False)):
        assert any("exp_counts" in finding.message for finding in zl.diagnose(trace).findings) == named


def test_a_request_that_cannot_be_met_fetches_nothing(monkeypatch):
    monkeypatch.setattr(releases, "fetch", pytest.fail)
    with pytest.raises(ValueError, match="Only the cases 5220 and 5578"):
        zl.cases.run("4957", engine="deepspeed")
    with pytest.raises(ValueError, match="no engine 'megatron'"):
        zl.cases.run("5220", engine="megatron")


def test_a_failed_fetch_says_what_to_do_and_leaves_nothing(monkeypatch, tmp_path):
    def pip(command, **options):
        (Path(command[command.index("--target") + 1]) / "deepspeed").mkdir(parents=True)
        return subprocess.CompletedProcess(command, 1, "", "Connection lost")

    monkeypatch.setattr(subprocess, "run", pip)
    with pytest.raises(RuntimeError, match=r"Connection lost\n.*pip install --no-deps"):
        releases.fetch("0.13.4", tmp_path)
    assert list(tmp_path.iterdir()) == []
