"""Choosing a hook from Python and the environment, in one process."""

import copy
import pickle
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from parameterized import parameterized

from accelerate import Accelerator, DDPCommunicationHookType
from accelerate import DistributedDataParallelKwargs as Handler
from accelerate.comm_hooks.config.table import HOOKS
from accelerate.state import AcceleratorState, DistributedType
from accelerate.utils import patch_environment

from ..ranks import messages


@pytest.fixture(autouse=True)
def fresh_state():
    yield
    AcceleratorState._reset_state(True)


def test_the_enum_is_the_table():
    assert {member.value for member in DDPCommunicationHookType} == set(HOOKS)


@parameterized.expand(["PowerSGD", "power-sgd", " POWER_SGD ", "Power SGD", (DDPCommunicationHookType.POWER_SGD,)])
def test_spellings(spelling):
    assert Handler(comm_hook=spelling).comm_hook is DDPCommunicationHookType.POWER_SGD


def test_defaults_are_stocks():
    handler = Handler()
    assert (handler.comm_hook, handler.comm_wrapper) == (DDPCommunicationHookType.NO,) * 2
    assert (handler.comm_state_option, handler.bucket_cap_mb, handler.to_kwargs()) == ({}, 25, {})
    handler = Handler(0, True, 7, True, comm_hook="int8", shard_optimizer=True)
    assert handler.to_kwargs() == {"bucket_cap_mb": 7, "find_unused_parameters": True}
    assert pickle.loads(pickle.dumps(handler)).comm_settings() == copy.deepcopy(handler).comm_settings()


@parameterized.expand(
    [
        "matrix_approximation_rank=4, warm_start=No,exclude=a,b",
        '{"matrix_approximation_rank": "4", "warm_start": false, "exclude": ["b", "a"]}',
        ({"Matrix-Approximation-Rank": 4.0, "warm_start": "false", "exclude": "a b"},),
    ]
)
def test_forms_of_options(options):
    settings = Handler(comm_hook="power_sgd", comm_state_option=options).comm_settings()
    assert settings.options == {"matrix_approximation_rank": 4, "warm_start": False, "exclude": ["a", "b"]}


@parameterized.expand(
    [
        ({"comm_hook": "int9"}, r"Did you mean `int\d`.*power_sgd"),
        ({"comm_hook": "__import__('os').system('true')"}, "Unknown DDP communication hook"),
        ({"comm_hook": True}, "Choose from"),
        ({"comm_wrapper": "int8"}, "no, fp16, bf16"),
        ({"comm_state_option": {"rank": 2}}, "Did you mean `matrix_approximation_rank`"),
        ({"comm_state_option": "matrix_approximation_rank=0"}, "at least 1"),
        ({"comm_state_option": "random_seed=1.5"}, "whole number"),
        ({"comm_state_option": "random_seed=1,random_seed=2"}, "twice"),
        ({"comm_state_option": "min_compression_rate=nan"}, "expected a number"),
        ({"comm_state_option": "{oops"}, "JSON"),
        ({"comm_state_option": "exclude=" + "x" * 70_000}, "64 KiB"),
        ({"bucket_cap_mb": -1}, "bucket_cap_mb"),
        ({"shard_optimizer": "perhaps"}, "true or false"),
        ({"com_hook": "int8"}, "Did you mean `comm_hook`"),
    ]
)
def test_bad_values_are_refused_at_once(fields, words):
    with pytest.raises(ValueError, match=words):
        Accelerator(cpu=True, comm_hook=fields)


def test_python_beats_the_environment_and_takes_its_options_along():
    variables = {
        "comm_hook": "power_sgd",
        "comm_wrapper": "fp16",
        "comm_state_option": "random_seed=3",
        "bucket_cap_mb": 9,
    }
    with patch_environment(**{f"accelerate_ddp_{name}": value for name, value in variables.items()}):
        unset, overridden, off, late = Handler(), Handler(comm_hook="int2"), Handler(comm_hook="no"), Handler()
    late.comm_hook = "int2"
    settings = unset.comm_settings()
    assert (settings.hook, settings.wrapper, settings.options) == ("power_sgd", "fp16", {"random_seed": 3})
    for settings in (overridden.comm_settings(), late.comm_settings()):
        assert (settings.hook, settings.options, settings.bucket_cap_mb, settings.notices) == ("int2", {}, 9, ())
    assert not off.comm_settings().has_hook


def test_within_node_outlives_the_hook_and_options_that_it_came_with():
    with patch_environment(
        accelerate_ddp_comm_hook="int8", accelerate_ddp_comm_state_option="random_seed=3,within_node=flat"
    ):
        given = [
            {"comm_hook": "int4"},
            {"comm_state_option": "random_seed=4"},
            {"comm_state_option": {"within_node": "bf16"}},
        ]
        options = [Handler(**fields).comm_settings().options for fields in given]
    assert options == [{"within_node": "flat"}, {"random_seed": 4, "within_node": "flat"}, {"within_node": "bf16"}]


def test_the_argument_joins_a_handler_or_its_subclass():
    @dataclass
    class Mine(Handler):
        init_sync: bool = True

    given = Mine(find_unused_parameters=True, init_sync=False)
    handler = Accelerator(cpu=True, kwargs_handlers=[given], comm_hook="INT8").ddp_handler
    assert (handler.comm_hook.value, given.comm_hook.value) == ("int8", "no")
    assert handler.to_kwargs() == {"find_unused_parameters": True, "init_sync": False}
    with pytest.raises(ValueError, match="one place"):
        Accelerator(cpu=True, kwargs_handlers=[Mine(comm_hook="fp16")], comm_hook="int8")
    with pytest.warns(UserWarning, match="only the last counts"):
        assert Accelerator(cpu=True, kwargs_handlers=[Handler(comm_hook="fp16"), given]).ddp_handler is given


def test_with_one_process_the_hook_is_idle_and_the_optimizer_plain():
    accelerator = Accelerator(cpu=True, comm_hook={"comm_hook": "int4", "shard_optimizer": True, "comm_report": 1})
    with messages() as said:
        for _ in range(2):
            model = torch.nn.Linear(2, 2)
            model, optimizer = accelerator.prepare(model, torch.optim.LBFGS(model.parameters()))
    assert len(said) == 3 and all("idle" in line for line in said)
    assert set(optimizer.state_dict()) == {"state", "param_groups"} and accelerator.comm_stats()["steps"] == 0
    assert pickle.loads(pickle.dumps(accelerator)).ddp_handler.comm_hook.value == "int4"


def posing_as(kind, fields, deepspeed_config=None):
    """Neither FSDP1 nor DeepSpeed runs on CPUs, so only the state names it."""
    accelerator = Accelerator(cpu=True, comm_hook=fields)
    plugin = SimpleNamespace(selected=True, deepspeed_config=deepspeed_config)
    accelerator.state.fsdp_plugin, accelerator.state.deepspeed_plugins = SimpleNamespace(fsdp_version=1), plugin
    accelerator.state.distributed_type = kind
    return accelerator


def said_by_prepare(accelerator):
    with messages() as said:
        accelerator.prepare_optimizer(torch.optim.SGD(torch.nn.Linear(2, 2).parameters()))
    return said


@parameterized.expand([(DistributedType.FSDP, "FSDP1"), (DistributedType.DEEPSPEED, "DeepSpeed")])
def test_other_strategies_refuse_sharding(kind, name):
    with pytest.raises(ValueError, match=f"DDP only, and {name}"):
        said_by_prepare(posing_as(kind, {"shard_optimizer": True}))


def test_fsdp1_warns_of_a_hook_and_names_fsdp2():
    (warning,) = said_by_prepare(posing_as(DistributedType.FSDP, "int8"))
    assert "no effect under FSDP1" in warning and "`fsdp_version: 2`" in warning


@parameterized.expand(
    [
        ("bf16", "", None, "bf16", ["it is DeepSpeed's `communication_data_type`"]),
        ("fp16", "exclude=head", "FP16", "FP16", ["it is DeepSpeed's", "exclude has no effect"]),
        ("fp16", "", "fp32", "fp32", ["whose config sets `communication_data_type` to fp32"]),
        ("int4", "weights=int8", None, None, ["ZeRO++: `zero_quantized_gradients`", "`zero_quantized_weights`"]),
        ("no", "", None, None, []),
    ]
)
def test_deepspeed_takes_a_cast_unless_its_config_has_a_type(hook, options, before, after, lines):
    config = {"communication_data_type": before} if before else {}
    fields = {"comm_hook": hook, "comm_state_option": options}
    said = said_by_prepare(posing_as(DistributedType.DEEPSPEED, fields, config))
    assert config.get("communication_data_type") == after
    assert len(said) == len(lines) and all(words in line for words, line in zip(lines, said))


def test_importing_accelerate_loads_only_the_handlers_methods():
    code = "import sys, accelerate; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    ours = [name for name in loaded.split() if "comm_hooks" in name or name.endswith(("ddp", "config.reading"))]
    assert "transformers" not in loaded.split()
    assert sorted(ours) == ["accelerate.comm_hooks", "accelerate.comm_hooks.fields"]
