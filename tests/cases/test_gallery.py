"""Every planted bug is named by the right check, promptly, from the saved trace alone."""

import json
import pickle

import pandas as pd
import pytest

import zmoe_lab as zl
from zmoe_lab.cases.catalog import CASES

BY_DEFAULT = {"5150"}
BUGS = [
    pytest.param(name, marks=() if name in BY_DEFAULT else pytest.mark.exhaustive)
    for name, case in CASES.items()
    if case.check
]
ONLY_SLOW = {"5578", "7418"}
# What may be deliberate is no error. Each finding must also give the cause or the measure of its mistake.
IN_THE_SCRIPT = {
    "26221": ("warning", "use_reentrant=False"),
    "1408": ("warning", "to the loss that has no gradient"),
    "93": ("warning", "DistributedSampler"),
    "210": ("warning", "moves 3 times per update"),
    "6170": ("warning", "4 times too small"),
    "115": ("warning", "Adam starts with no moments"),
    "2206": ("note", "from 28 to 112 labels"),
}
# Where each finding leads, and a part of the first value of each kind of evidence that must be there.
SHOWN = {
    "4957": ("gradient_scaling", {"parameter": "experts"}),
    "6546": ("gradient_scaling", {"parameter": "experts"}),
    "7967": ("gradient_scaling", {"micro": "1", "parameter": ""}),
    "7839": ("gradient_scaling", {"parameter": ""}),
    "7418": ("bucket_flushes", {"bucket": "1"}),
    "2343": ("bucket_flushes", {"bucket": "0", "parameter": "blocks"}),
    "5606": ("gradient_scaling", {"parameter": ""}),
    "5220": ("norm_averaging", {"site": "norms.py"}),
    "5241": ("norm_averaging", {"parameter": "norm.weight"}),
    "5578": ("sync_timeline", {"site": "routing.py"}),
    "7986": ("routing", {"layer": "mlp", "expert": ""}),
    "4966": ("sync_timeline", {"site": "gatherer.py"}),
    "1492": ("updates", {"parameter": "weight"}),
    "503": ("updates", {"parameter": "", "group": "0"}),
    "5104": ("updates", {"parameter": "", "group": "0"}),
    "5156": ("updates", {"parameter": "gate.weight"}),
    "4141": ("updates", {"parameter": ""}),
    "26221": ("updates", {"parameter": "lora"}),
    "1408": ("updates", {}),
    "93": ("updates", {"batch": ""}),
    "210": ("updates", {"group": "0"}),
    "6170": ("gradient_scaling", {"micro": "0"}),
    "115": ("updates", {"parameter": "", "group": "0"}),
    "2206": ("gradient_scaling", {"micro": "0"}),
    **dict.fromkeys(("8475", "3816", "5150", "7580"), ("norm_averaging", {})),
}


def assert_evidence_is_in_the_trace(finding, trace):
    assert finding.view
    assert json.loads(json.dumps(finding.evidence)) == {k: list(v) for k, v in finding.evidence.items()}
    assert pickle.loads(pickle.dumps(finding)).evidence == finding.evidence
    tables = {
        "parameter": [trace.parameters], "site": [trace.syncs, trace.collectives], "bucket": [trace.buckets],
        "micro": [trace.phases], "layer": [trace.routing], "expert": [trace.routing],
        "group": [trace.hyperparameters], "batch": [trace.backwards], "rank": [trace.steps],
        "collective": [trace.collectives.reset_index(names="collective")],
    }  # fmt: skip
    for kind, values in finding.evidence.items():
        rows = pd.concat(tables[kind])
        rows = rows[rows["step"] == finding.step] if "step" in rows else rows
        assert set(values) <= set(rows[kind]), finding
        assert set(values) & set(
            rows.loc[rows["rank"] == finding.evidence.get("rank", finding.ranks)[0], kind]
        ), finding


def reloaded(trace, folder):
    trace.save(folder)
    return zl.diagnose(zl.load_trace(folder))


@pytest.mark.parametrize("name", BUGS)
def test_the_leading_finding_names_the_bug(name, tmp_path):
    result = zl.cases.run(name)
    case, report = result.case, reloaded(result.broken, tmp_path / "broken")
    leading = report.findings[0]
    assert leading.check == case.check, report
    assert case.first_step <= leading.step <= case.first_step + 1
    severity, words = IN_THE_SCRIPT.get(name, ("warning" if name in ONLY_SLOW else "error", ""))
    assert leading.severity == severity
    assert words in leading.message
    assert len(report.errors) <= 1, report
    assert bool(result.error) == (case.ending != "finishes")

    view, marked = SHOWN[name]
    assert leading.view == view
    for kind, part in marked.items():
        assert part in str(leading.evidence[kind][0])
    for finding in report.findings:
        for one in (finding, *finding.consequences):
            assert_evidence_is_in_the_trace(one, result.broken)

    healthy = reloaded(result.fixed, tmp_path / "fixed")
    assert not healthy.errors, healthy
    assert healthy.checks[case.check].status == "passed"
    assert healthy.checks["stragglers"].status == "passed", healthy
    assert case.url in result._repr_html_()

    if name in IN_THE_SCRIPT:
        assert len(report.findings) == 1, report
        assert not healthy.findings, healthy
        # The mistake changes the training, and not only the report.
        assert result.broken.steps.loss.tolist() != result.fixed.steps.loss.tolist()
    if name in ONLY_SLOW:
        assert result.broken.steps.loss.tolist() == pytest.approx(result.fixed.steps.loss.tolist(), rel=1e-6)
        assert result.broken.steps.end_us.max() > result.fixed.steps.end_us.max()
    if name == "5220":
        assert "No backend type associated with device type cpu" in result.error


@pytest.mark.exhaustive
def test_only_the_kind_of_decay_changes_what_the_optimizers_do():
    result = zl.cases.run("#484")
    assert not zl.diagnose(result.broken).errors + zl.diagnose(result.fixed).errors
    table = result.comparison
    losses = table.groupby("adam_w_mode")["last loss"]
    assert (losses.max() - losses.min()).max() < 1e-4 < abs(losses.mean().diff().iloc[-1])
    offloaded = table[table.offload & table.adam_w_mode].set_index("optimizer")["step, modelled ms"]
    assert offloaded["CPUAdam"] < offloaded["AdamW"]


def test_the_gallery_and_an_unknown_name():
    gallery, url = zl.cases.gallery(), zl.cases.get(26221).url
    assert isinstance(gallery, pd.DataFrame)
    assert len(gallery) == 29
    for shown in (gallery, gallery[gallery.check == "no_gradient"]):
        assert url in repr(shown)
        assert f'<a href="{url}" target="_blank">{url}</a>' in shown._repr_html_()
    with pytest.raises(ValueError, match=r"no case 1.*4957"):
        zl.cases.run(1)


def test_a_mystery_hides_its_answer():
    mystery = zl.cases.mystery(3)
    assert mystery.case.name in mystery.suspects
    assert mystery.case.name not in repr(mystery) + repr(mystery.trace.info)
    assert zl.diagnose(mystery.trace).findings[0].check == mystery.case.check
