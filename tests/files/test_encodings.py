"""Input in another format or encoding is refused by name, and a file name that is not UTF-8 hides nothing."""

import os
import sys
import warnings

import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests.files import runs

LATIN_1 = os.fsdecode(b"caf\xe9")
SHOWN = r"caf\udce9"


@pytest.mark.parametrize(
    "content", ["stage: 2\n", "---\na: 1\n", "# note\n1: a\n", '"fp16": true\n', "[fp16]\na = 1\n"]
)
def test_a_config_in_another_format_is_told_that_json_is_needed(tmp_path, content):
    (tmp_path / "config").write_text(content)
    with pytest.raises(zl.ConfigError, match=r"must be one JSON object.*Convert YAML") as caught:
        zl.read_config(tmp_path / "config")
    assert "placeholder" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_a_text_in_another_encoding_is_told_that_utf_8_is_needed(tmp_path, encoding):
    (tmp_path / "text").write_text("café au lait", encoding=encoding)
    with pytest.raises(ValueError, match="UTF-8 is needed, so save the file as UTF-8"):
        zl.models.Text(tmp_path / "text")


def fail_with_undecodable_names():
    model = torch.nn.Sequential()
    model.add_module(LATIN_1, torch.nn.Linear(4, 4))
    engine = runs.start(model, stage=3)
    with zl.trace(engine):
        runs.step(engine)
        tensor = torch.ones(1, device=engine.device)
        exec(compile("dist.all_reduce(x)", f"{LATIN_1}.py", "exec"), {"dist": dist, "x": tensor})
        warnings.warn(f"odd sample {LATIN_1}", stacklevel=1)
        raise ValueError(f"bad sample {LATIN_1}")


def test_undecodable_errors_names_and_sites_reach_the_user_and_the_files(ranks, tmp_path, capsys):
    with pytest.raises(zl.RankError) as caught:
        ranks(2).run(fail_with_undecodable_names)
    assert f"bad sample {SHOWN}" in str(caught.value)
    assert f"odd sample {SHOWN}" in capsys.readouterr().err
    assert caught.value.exception.args == (f"bad sample {LATIN_1}",)

    caught.value.trace.save(tmp_path)
    trace = zl.load_trace(tmp_path)
    assert set(trace.endings["error"]) == {f"ValueError: bad sample {SHOWN}"}
    assert f"{SHOWN}.weight" in set(trace.parameters["parameter"])
    assert f"{SHOWN}.py:1" in set(trace.collectives["site"])
    assert any(SHOWN in finding.message for finding in zl.diagnose(trace).findings)


def save_and_load(folder):
    engine = runs.start(torch.nn.Linear(4, 4))
    engine.save_checkpoint(folder, LATIN_1, {"file": LATIN_1})
    return engine.load_checkpoint(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_folder_with_an_undecodable_name_serves_as_any_other(ranks, tmp_path):
    folder = tmp_path / LATIN_1
    assert ranks(2).run(save_and_load, folder)[0] == (str(folder / LATIN_1), {"file": LATIN_1})
    (folder / "file").write_text("{}")
    assert SHOWN in repr(zl.models.Text(folder / "file"))
    assert SHOWN in repr(zl.read_config(folder / "file"))
