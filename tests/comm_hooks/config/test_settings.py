"""Choosing a hook from Python and the environment, in one process."""

import copy
import pickle
import subprocess
import sys
from dataclasses import dataclass

import pytest
from parameterized import parameterized

from accelerate import Accelerator, DDPCommunicationHookType
from accelerate import DistributedDataParallelKwargs as Handler
from accelerate.comm_hooks.config.table import HOOKS
from accelerate.utils import patch_environment


pytestmark = pytest.mark.usefixtures("fresh_state")


def test_the_enum_is_the_table():
    assert {member.value for member in DDPCommunicationHookType} == set(HOOKS)


@parameterized.expand(["PowerSGD", "power-sgd", " POWER_SGD ", "Power SGD", (DDPCommunicationHookType.POWER_SGD,)])
def test_spellings(spelling):
    assert Handler(comm_hook=spelling).comm_hook is DDPCommunicationHookType.POWER_SGD


def test_defaults_are_stocks():
    handler = Handler()
    assert (handler.comm_hook, handler.comm_wrapper) == (DDPCommunicationHookType.NO,) * 2
    assert (handler.comm_state_option, handler.bucket_cap_mb, handler.to_kwargs()) == ({}, 25, {})
    handler = Handler(0, True, 7, True, comm_hook="bf16")
    assert handler.to_kwargs() == {"bucket_cap_mb": 7, "find_unused_parameters": True}
    assert pickle.loads(pickle.dumps(handler)).comm_settings() == copy.deepcopy(handler).comm_settings()


@parameterized.expand(
    [
        "matrix_approximation_rank=4, warm_start=No",
        '{"matrix_approximation_rank": "4", "warm_start": false}',
        ({"Matrix-Approximation-Rank": 4.0, "warm_start": "false"},),
    ]
)
def test_forms_of_options(options):
    settings = Handler(comm_hook="power_sgd", comm_state_option=options).comm_settings()
    assert settings.options == {"matrix_approximation_rank": 4, "warm_start": False}


@parameterized.expand(
    [
        ({"comm_hook": "fp17"}, "Did you mean `fp16`.*power_sgd"),
        ({"comm_hook": "__import__('os').system('true')"}, "Unknown DDP communication hook"),
        ({"comm_hook": True}, "Choose from"),
        ({"comm_wrapper": "power_sgd"}, "no, fp16, bf16"),
        ({"comm_state_option": {"rank": 2}}, "Did you mean `matrix_approximation_rank`"),
        ({"comm_state_option": "matrix_approximation_rank=0"}, "at least 1"),
        ({"comm_state_option": "random_seed=1.5"}, "whole number"),
        ({"comm_state_option": "random_seed=1,random_seed=2"}, "twice"),
        ({"comm_state_option": "min_compression_rate=nan"}, "expected a number"),
        ({"comm_state_option": "{oops"}, "JSON"),
        ({"comm_state_option": "exclude=" + "x" * 70_000}, "64 KiB"),
        ({"bucket_cap_mb": -1}, "bucket_cap_mb"),
        ({"comm_state_option": "warm_start=perhaps"}, "true or false"),
        ({"com_hook": "bf16"}, "Did you mean `comm_hook`"),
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
        unset, overridden, off, late = Handler(), Handler(comm_hook="bf16"), Handler(comm_hook="no"), Handler()
    late.comm_hook = "bf16"
    settings = unset.comm_settings()
    assert (settings.hook, settings.wrapper, settings.options) == ("power_sgd", "fp16", {"random_seed": 3})
    for settings in (overridden.comm_settings(), late.comm_settings()):
        assert (settings.hook, settings.options, settings.bucket_cap_mb, settings.notices) == ("bf16", {}, 9, ())
    assert not off.comm_settings().has_hook


def test_the_argument_joins_a_handler_or_its_subclass():
    @dataclass
    class Mine(Handler):
        init_sync: bool = True

    given = Mine(find_unused_parameters=True, init_sync=False)
    handler = Accelerator(cpu=True, kwargs_handlers=[given], comm_hook="BF16").ddp_handler
    assert (handler.comm_hook.value, given.comm_hook.value) == ("bf16", "no")
    assert handler.to_kwargs() == {"find_unused_parameters": True, "init_sync": False}
    with pytest.raises(ValueError, match="one place"):
        Accelerator(cpu=True, kwargs_handlers=[Mine(comm_hook="fp16")], comm_hook="bf16")
    with pytest.warns(UserWarning, match="only the last counts"):
        assert Accelerator(cpu=True, kwargs_handlers=[Handler(comm_hook="fp16"), given]).ddp_handler is given


def test_importing_accelerate_loads_only_the_handlers_methods():
    code = "import sys, accelerate; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    ours = [name for name in loaded.split() if "comm_hooks" in name or name.endswith(("ddp", "config.reading"))]
    assert "transformers" not in loaded.split()
    assert sorted(ours) == [
        "accelerate.comm_hooks",
        "accelerate.comm_hooks.config",
        "accelerate.comm_hooks.config.fields",
    ]
