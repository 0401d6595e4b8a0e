"""`zmoe-lab`, called in this process so that the ranks come from the warm fork server."""

import os
import re

import pytest
import torch

import zmoe_lab as zl
from zmoe_lab.cli import doctor, lab, main
from zmoe_lab.optim import kernels

LINK = r"\]\(([\w./]+\.(?:md|ipynb))"


def figures(output):
    return {name: float(value) for name, value in re.findall(r"^(\w.*?):\s+(\d+\.\d+)", output, re.M)}


@pytest.fixture
def lessons(tmp_path, monkeypatch):
    folder = tmp_path / "source"
    for name in (lab.FIRST_LESSON, "02_more.ipynb", "solutions/02_more.ipynb", "src/02_more.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("as shipped")
    monkeypatch.setattr(lab, "find_lessons", lambda: folder)
    return folder


@pytest.mark.exhaustive
def test_the_demo_learns_and_uses_its_experts(tmp_path, capsys):
    out, saved = tmp_path / "demo.html", tmp_path / "trace"
    assert main(["demo", "--steps=15", "--device=lab", f"--out={out}", f"--save-trace={saved}"]) == 0
    printed = figures(capsys.readouterr().out)
    assert printed["Final training loss"] < printed["Unigram entropy of the text"]
    assert printed["Held-out loss"] < printed["Held-out loss, experts zeroed"]
    assert len(re.findall("<img|<svg", out.read_text())) >= 4
    info = zl.load_trace(saved).info
    assert (info.world_size, info.stage, info.ep_size, info.offload_optimizer) == (4, 2, 2, True)


@pytest.mark.parametrize(("wrong_by", "code"), [(1, 0), (2, 1)])
def test_report_fails_on_an_error_finding(ranks, tmp_path, capsys, wrong_by, code):
    def train():
        config = {"train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "Adam"}}
        parts = zl.Parts(divisor=lambda *args, **kwargs: 2 * wrong_by)
        engine, *_ = zl.initialize(model=torch.nn.Linear(4, 4), config=config, parts=parts)
        with zl.trace(engine):
            for _ in range(2):
                engine.backward(engine(torch.randn(2, 4, device=engine.device)).square().mean())
                engine.step()

    ranks(2).run(train).trace.save(tmp_path / "trace")
    assert main(["report", str(tmp_path / "trace"), "--out", str(tmp_path / "r.html")]) == code
    assert ("error [" in capsys.readouterr().out) == bool(code)
    assert "<html" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("report absent", "absent"),
        ("report short.txt", "short.txt"),
        ("report short.txt --out short.txt", "would overwrite the input"),
        ("demo --text absent.txt", "absent.txt"),
        ("demo --text short.txt", "has 5 characters"),
        ("demo --out short.txt/r.html", "short.txt is a file"),
        ("demo --save-trace short.txt", "short.txt is a file"),
        ("demo --out .", "is a folder"),
        ("demo --ranks 999", "from 1 to"),
        ("lab short.txt", "is a file"),
        ("lab --port 8890", "--port=8890"),
    ],
)
@pytest.mark.usefixtures("lessons")
def test_bad_input_gets_one_line_and_exit_code_2(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("brief")
    assert main(arguments.split()) == 2
    assert words in capsys.readouterr().err
    assert sorted(os.listdir()) == ["short.txt", "source"]
    assert (tmp_path / "short.txt").read_text() == "brief"


@pytest.mark.usefixtures("lessons")
def test_lab_never_overwrites(tmp_path):
    folder = tmp_path / "my course"
    assert main(["lab", str(folder), "--copy-only"]) == 0
    (folder / lab.FIRST_LESSON).write_text("my work")
    (folder / "02_more.ipynb").unlink()
    assert main(["lab", str(folder), "--copy-only"]) == 0
    assert {str(f.relative_to(folder)): f.read_text() for f in folder.rglob("*") if f.is_file()} == {
        lab.FIRST_LESSON: "my work",
        "02_more.ipynb": "as shipped",
        "solutions/02_more.ipynb": "as shipped",
    }


def test_the_glossary_and_the_questions_are_copied_and_every_link_leads_somewhere(tmp_path):
    assert main(["lab", str(tmp_path), "--copy-only"]) == 0
    pages = [*tmp_path.rglob("*.ipynb"), *tmp_path.glob("*.md")]
    links = {(page.parent / name).resolve() for page in pages for name in re.findall(LINK, page.read_text())}
    assert {tmp_path / "glossary.md", tmp_path / "faq.md"} <= links
    assert [link for link in links if not link.is_file()] == []


@pytest.mark.usefixtures("lessons")
def test_doctor_and_lab_go_on_with_the_lessons_that_were_copied(tmp_path, monkeypatch, capsys):
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    monkeypatch.setattr(doctor, "CHECKS", [])
    for command in (["lab", "my course", "--copy-only"], ["lab", "--copy-only"], ["doctor"]):
        assert main(command) == 0
    assert capsys.readouterr().out.endswith("Next: zmoe-lab lab 'my course'\n")
    assert os.listdir() == ["my course"]
    monkeypatch.chdir("my course")
    os.remove("01_tour.ipynb")  # for a fresh copy
    assert main(["lab", "--copy-only"]) == 0
    assert os.path.isfile("01_tour.ipynb")
    assert not os.path.exists("solutions/solutions")


@pytest.mark.usefixtures("lessons")
def test_doctor_passes_here(capsys):
    assert main(["doctor"]) == 0
    assert "4 ranks on lab" in capsys.readouterr().out


def test_doctor_says_how_to_mend(monkeypatch, capsys):
    needs = ["torch<2", "no-such-package", 'also-absent; extra == "test"']
    monkeypatch.setattr(doctor.metadata, "requires", lambda name: needs)
    monkeypatch.setattr(kernels, "AVAILABLE", [kernels.FALLBACK])
    monkeypatch.setattr(doctor, "CHECKS", doctor.CHECKS[:4])
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    assert re.search(r"FAILED +packages +torch<2 is needed, and .*; no-such-package is missing\.\n", out)
    assert re.search(r"warning +CPUAdam .*\n +Install a C compiler", out)
