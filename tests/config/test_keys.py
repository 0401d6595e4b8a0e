"""Each key gets one verdict, and the report shows it."""

import pickle
import warnings
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from zmoe_lab.engine.config import ConfigError, choices, keys, read_config


def nested(dotted):
    config = {}
    for key, value in dotted.items():
        *sections, name = key.split(".")
        section = config
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    return config


@pytest.mark.parametrize(
    ("key", "on", "off", "feature"),
    [
        ("optimizer.type", "Lamb", "adam", "LAMB"),
        ("optimizer.type", "OneBitAdam", "ADAMW", "1-bit Adam"),
        ("scheduler.type", "ReduceLROnPlateau", "warmup_lr", "ReduceLROnPlateau"),
        ("tensor_parallel", {"autotp_size": 2}, {"autotp_size": 1}, "tensor parallelism"),
        ("tensor_parallel", {"tp": {"tp_size": 2}}, {"tp": {"tp_size": "1"}}, "tensor parallelism"),
        ("pipeline", {"stages": 2}, {"stages": "auto"}, "pipeline parallelism"),
        ("zero_optimization.offload_optimizer.device", "NVMe", "CPU", "NVMe"),
        ("zero_optimization.zenflow", {}, None, "ZenFlow"),
        ("zero_optimization.zero_quantized_weights", True, "false", "quantisation"),
        ("amp", {"enabled": True}, {"enabled": "auto", "opt_level": "auto"}, "Apex"),
        ("quantize_training", {"quantize_groups": 8}, {"enabled": False}, "quantised"),
        ("gradient_allreduce_op", "sum", "Mean", "summing"),
        ("managed_gradient_accumulation", False, True, "accumulation"),
    ],
)
def test_a_feature_is_read_then_refused_by_name_unless_it_is_off(key, on, off, feature):
    config = read_config(nested({key: on}))
    assert feature in config.unsupported[key]
    with pytest.raises(ConfigError, match=f"{key}: .*{feature}"):
        config.resolve(1)
    assert read_config(nested({key: off})).resolve(1).zero.stage == 0


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("gradient_cliping", "gradient_clipping"),
        ("zero_optimisation", "zero_optimization"),
        ("zero", "zero_optimization"),
        ("zero_stage", "zero_optimization.stage"),
        ("FP16", "fp16"),
        ("fp16.enable", "fp16.enabled"),
        ("stage", "zero_optimization.stage"),
        ("zero_optimization.gradient_clipping", "gradient_clipping"),
        ("zero_optimization.gradient_cliping", "gradient_clipping"),
        ("zero_optimization.offload_params", "zero_optimization.offload_param"),
        ("train-batch-size", "train_batch_size"),
        ("micro_batch_size", "train_micro_batch_size_per_gpu"),
        ("optimizer.params.weight_deacy", "weight_decay"),
        ("optimizer.params.learning_rate", "lr"),
        ("optimizer.lr", "optimizer.params.lr"),
    ],
)
def test_a_slip_that_would_change_training_is_refused_with_a_suggestion(key, meant):
    config = read_config(nested({"optimizer.type": "Adam", key: 1}))
    with pytest.raises(ConfigError, match=f'{key}: .*did you mean "{meant}"'):
        config.resolve(1)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("zero_optimization.reduce_buckt_size", 'did you mean "zero_optimization.reduce_bucket_size"'),
        ("steps_per_prnt", 'did you mean "steps_per_print"'),
        ("my_own_setting", "my_own_setting: unknown key$"),
    ],
)
def test_a_harmless_unknown_key_is_ignored_with_a_warning(key, message):
    with pytest.warns(UserWarning, match=message):
        config = read_config(nested({key: 1}))
    assert list(config.ignored) == [key]
    assert config.resolve(1) == read_config({}).resolve(1)


def test_an_unknown_warmup_type_is_log_as_in_deepspeed():
    with pytest.warns(UserWarning, match='uses "log"'):
        config = read_config({"scheduler": {"type": "WarmupLR", "params": {"warmup_type": "cosine"}}})
    assert config.resolve(1).scheduler.params == {}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            {"zero_optimization": True, "allgather_size": 9},
            {keys.STAGE: 1, keys.ZERO + "allgather_bucket_size": 9},
        ),
        ({keys.ZERO + "cpu_offload": True}, {keys.OFFLOAD_OPTIMIZER: "cpu"}),
        ({keys.STAGE: 3, keys.ZERO + "cpu_offload_params": True}, {keys.STAGE: 3, keys.OFFLOAD_PARAM: "cpu"}),
        (
            {keys.STAGE: 3, keys.ZERO + "max_reuse_distance": 0},
            {keys.STAGE: 3, keys.ZERO + "stage3_max_reuse_distance": 0},
        ),
        ({"bfloat16.enabled": "True"}, {"bf16.enabled": True}),
        ({"bf16.enabled": 1.0}, {"bf16.enabled": True}),
        ({keys.STAGE: "2", "gradient_clipping": "5e-1"}, {keys.STAGE: 2.0, "gradient_clipping": 0.5}),
        ({"communication_data_type": "torch.BFloat16"}, {"communication_data_type": torch.bfloat16}),
    ],
)
def test_other_spellings_mean_the_same(old, new):
    config = read_config(nested(old))
    assert set(config.honoured) == set(old)
    assert config.resolve(1) == read_config(nested(new)).resolve(1) != read_config({}).resolve(1)


@pytest.mark.parametrize("offload", [{"offload_param": {"device": "cpu"}}, {"cpu_offload_params": True}])
def test_parameter_offload_below_stage_3_is_ignored_with_a_warning(offload):
    with pytest.warns(UserWarning, match="offload_param.*applies only at stage 3"):
        written = read_config({"zero_optimization": {"stage": 2, **offload}})
    given = read_config({"zero_optimization": {"stage": "auto", **offload}}, {keys.STAGE: 2})
    assert list(written.honoured) == [keys.STAGE]
    assert not written.resolve(1).zero.offload_param
    assert not given.resolve(1).zero.offload_param


def test_an_fp16_section_that_was_renamed_to_bf16_trains():
    config = read_config({"bf16": {"enabled": True, "loss_scale": 0, "hysteresis": 2}})
    assert list(config.ignored) == ["bf16.loss_scale", "bf16.hysteresis"]
    assert config.resolve(1).dtype == torch.bfloat16
    assert '"fp16.loss_scale"' in read_config({"loss_scale": 0}).unsupported["loss_scale"]


def test_clipping_set_to_null_warns_that_it_still_clips():
    with pytest.warns(UserWarning, match="0 turns clipping off"):
        assert read_config({"gradient_clipping": None}).resolve(1).gradient_clipping == 1


def test_the_report_shows_every_verdict_and_escapes_html():
    config = read_config(
        {
            "_<script>": "note",
            "steps_per_print": 10,
            "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto", "stage3_max_live_parameters": 1},
        }
    )
    config.resolve(2, hidden_size=30)
    for report in (repr(config), config._repr_html_(), repr(pickle.loads(pickle.dumps(config)))):
        for expected in ("Honoured", "900: hidden size²", "applies only at stage 3", "steps_per_print"):
            assert expected in report
    assert "<script>" not in config._repr_html_()
    assert "will refuse" in repr(read_config({"optimizer": {"type": "Lamb"}}))


def test_a_config_neither_changes_nor_follows_its_dict():
    source = {"zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}}
    config = read_config(source)
    config.resolve(1, 8)
    assert source == {"zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}}
    source["zero_optimization"]["stage"] = 3
    assert read_config(config).resolve(1).zero.stage == 2


ALL_KEYS = sorted({*keys.HONOURED, *keys.IGNORED, *keys.UNSUPPORTED, *keys.RENAMED, *keys.OLD_SWITCHES})
ODD = [
    None,
    True,
    False,
    0,
    1,
    3,
    -1,
    0.5,
    1e400,
    10**400,
    float("nan"),
    "auto",
    "cpu",
    "",
    [],
    [0.9, 0.9],
    [[]],
]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.dictionaries(
        st.sampled_from(ALL_KEYS) | st.sampled_from([*keys.HONOURED, *choices.all_arguments()]) | st.text(),
        st.sampled_from(ODD),
        max_size=4,
    ),
    st.sampled_from([*choices.OPTIMIZERS, *ODD]),
    st.sampled_from(["WarmupLR", "OneCycle", None]),
)
def test_any_key_with_any_value_gets_exactly_one_verdict(entries, optimizer, scheduler):
    entries |= {"optimizer.type": optimizer, "scheduler.type": scheduler}
    with warnings.catch_warnings(action="ignore"):
        config = read_config(entries)
    assert sorted([*config.honoured, *config.ignored, *config.unsupported]) == sorted(entries)
    with suppress(ConfigError):  # and no other error
        config.resolve(2, 8)
    assert repr(config).startswith("Read the config")
