"""`accelerate config`, which one test drives through a pseudo-terminal."""

import pytest
import yaml

from accelerate.comm_hooks.config.table import HOOKS
from accelerate.commands.config.ddp import ask_ddp_config
from accelerate.utils import DistributedType

from ..commands import ACCELERATE
from .setups import ON_GPUS, interview


MULTI_CPU = "1"
MENU = "selecting with enter"


def answer(path, replies):
    """Takes every default but the machine, two processes, and `replies`, which are used up in order."""
    pexpect = pytest.importorskip("pexpect")
    terminal = pexpect.spawn(ACCELERATE[0], [*ACCELERATE[1:], "config", "--config_file", str(path)], encoding="utf-8")
    terminal.timeout, transcript, replies = (
        120,
        "",
        [("type of machine", MULTI_CPU), ("for distributed training?", "2"), *replies],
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
        ("16 bits", "BF16"),
    ]
    config, transcript = answer(tmp_path / "config.yaml", replies)
    assert "at least 1" in transcript
    assert config["ddp_config"] == {
        "ddp_comm_hook": "power_sgd",
        "ddp_comm_wrapper": "bf16",
        "ddp_comm_state_option": {"matrix_approximation_rank": 4, "start_powerSGD_iter": 1000},
    }


def test_declining_writes_no_section(tmp_path):
    section, asked = interview(tmp_path, ON_GPUS, ("for distributed training?", "2"))
    assert section == "no section" and any("communication hook?" in question for question in asked)


@pytest.mark.parametrize("kind", list(DistributedType))
def test_only_ddp_set_ups_are_asked(kind, monkeypatch):
    asked = []
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "")
    assert ask_ddp_config(kind) == {}
    assert bool(asked) == (kind.value not in ("NO", "FSDP", "DEEPSPEED", "MEGATRON_LM", "XLA"))
