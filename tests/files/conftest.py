import pytest
import torch

from tests.files.runs import traced_step


@pytest.fixture(scope="package")
def trace(ranks):
    return ranks(1, "cpu").run(traced_step, torch.nn.Linear(4, 4)).trace


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home folder, and an empty working folder in which a literal `~` would show."""
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    yield tmp_path / "home"
    assert not list((tmp_path / "work").iterdir())
