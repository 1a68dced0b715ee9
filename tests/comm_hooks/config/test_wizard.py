"""Drives `accelerate config` through a pseudo-terminal."""

import pytest
import yaml

from accelerate.comm_hooks.config.table import HOOKS
from accelerate.commands.config.ddp import ask_ddp_config
from accelerate.utils import DistributedType

from ..commands import ACCELERATE


MULTI_CPU, MULTI_GPU = "1", "4"
MENU = "selecting with enter"


def answer(path, machine, replies, cluster=()):
    """Takes every default but the machine, `cluster`, two processes, and `replies`, which are used up in order."""
    pexpect = pytest.importorskip("pexpect")
    terminal = pexpect.spawn(ACCELERATE[0], [*ACCELERATE[1:], "config", "--config_file", str(path)], encoding="utf-8")
    terminal.timeout, transcript, replies = (
        120,
        "",
        [("type of machine", machine), *cluster, ("for distributed training?", "2"), *replies],
    )
    while (found := terminal.expect([MENU, r"(\]:?|process\?) ?$", pexpect.EOF])) != 2:
        question = terminal.before.splitlines()[-2 if found == 0 else -1]
        transcript += terminal.before + terminal.after
        reply = replies.pop(0)[1] if replies and replies[0][0] in question else ""
        if found == 1:
            terminal.sendline(reply)
        for key in reply + "\r" if found == 0 else "":
            # The menu discards what is typed before it waits for a key.
            assert terminal.waitnoecho()
            terminal.send(key)
    terminal.close()
    assert terminal.exitstatus == 0 and not replies, transcript
    return yaml.safe_load(path.read_text()), transcript


def test_choosing_a_hook_and_correcting_answers(tmp_path):
    replies = [
        ("communication hook?", "perhaps"),
        ("communication hook?", "yes"),
        ("Which communication hook", str(list(HOOKS).index("power_sgd"))),
        ("matrix_approximation_rank", "0"),
        ("matrix_approximation_rank", "4"),
        ("exclude", "wte, lm_head"),
        ("16 bits", "BF16"),
        ("shard", "y"),
    ]
    config, transcript = answer(tmp_path / "config.yaml", MULTI_CPU, replies)
    assert "at least 1" in transcript and transcript.index("auto: times") < transcript.index("int8: 4x")
    assert config["ddp_config"] == {
        "ddp_comm_hook": "power_sgd",
        "ddp_comm_wrapper": "bf16",
        "ddp_comm_state_option": {
            "matrix_approximation_rank": 4,
            "start_powerSGD_iter": 1000,
            "exclude": ["lm_head", "wte"],
        },
        "ddp_shard_optimizer": True,
    }


def test_several_machines_are_asked_what_to_send_within_one(tmp_path):
    replies = [("communication hook?", "no"), ("shard", "yes"), ("within_node", "2")]
    config, _ = answer(
        tmp_path / "config.yaml",
        MULTI_CPU,
        replies,
        [("How many different machines", "2"), ("IP address", "127.0.0.1"), ("port", "29500")],
    )
    assert config["ddp_config"] == {"ddp_shard_optimizer": True, "ddp_comm_state_option": {"within_node": "int8"}}


def test_declining_writes_no_section(tmp_path):
    config, transcript = answer(tmp_path / "config.yaml", MULTI_GPU, [])
    assert (
        config["distributed_type"] == "MULTI_GPU"
        and "communication hook?" in transcript
        and "ddp_config" not in config
    )


@pytest.mark.parametrize("kind", list(DistributedType))
def test_only_ddp_set_ups_are_asked(kind, monkeypatch):
    asked = []
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "")
    assert ask_ddp_config(kind) == {}
    assert bool(asked) == (kind.value not in ("NO", "FSDP", "DEEPSPEED", "MEGATRON_LM", "XLA"))


@pytest.mark.parametrize("version", [1, 2])
def test_fsdp2_is_offered_its_hooks_and_int8_weights(version, monkeypatch):
    offered = []

    def choose_int4(question, lines, convert):
        offered.extend(line.partition(":")[0] for line in lines)
        return convert(offered.index("int4"))

    monkeypatch.setattr("builtins.input", lambda question: "" if "exclude" in question else "yes")
    monkeypatch.setattr("accelerate.commands.config.ddp._ask_options", choose_int4)
    section = ask_ddp_config(DistributedType.FSDP, 1, version)
    assert section == ({"ddp_comm_hook": "int4", "ddp_comm_state_option": {"weights": "int8"}} if version == 2 else {})
    assert "power_sgd" not in offered
