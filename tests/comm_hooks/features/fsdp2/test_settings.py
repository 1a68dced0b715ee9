"""What the wizard offers under FSDP2, and what other set-ups say of its settings."""

import pytest

from accelerate.utils import DistributedType

from ...config.setups import ON_GPUS, interview, posing_as, said_by_prepare


pytestmark = pytest.mark.usefixtures("fresh_state")


def under_fsdp(version):
    return ON_GPUS, ("FullyShardedDataParallel", "yes"), ("FSDP version", version)


def test_fsdp2_is_offered_its_hooks_and_int8_weights(tmp_path):
    replies = [("communication hook?", "yes"), ("Which communication hook", "int4"), ("weights in 8 bits", "yes")]
    section, asked = interview(tmp_path, *under_fsdp("2"), *replies)
    assert section == {"ddp_comm_hook": "int4", "ddp_comm_state_option": {"weights": "int8"}}
    assert "power_sgd" not in " ".join(asked["Which communication hook do you want to use?"])


def test_fsdp1_is_offered_nothing(tmp_path):
    section, asked = interview(tmp_path, *under_fsdp("1"))
    assert section == "no section" and "communication hook" not in " ".join(asked)


def test_the_warning_under_fsdp1_names_fsdp2():
    (warning,) = said_by_prepare(posing_as(DistributedType.FSDP, "int8"))
    assert "`fsdp_version: 2`" in warning


def test_under_deepspeed_the_warnings_name_its_own_quantization():
    config, fields = {}, {"comm_hook": "int4", "comm_state_option": "weights=int8"}
    gradients, weights = said_by_prepare(posing_as(DistributedType.DEEPSPEED, fields, config))
    assert "`zero_quantized_gradients`" in gradients and "`zero_quantized_weights`" in weights and not config
