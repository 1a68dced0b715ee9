"""Checks that the manual's tables match the code, that its examples run, and that its links lead somewhere."""

import dataclasses
import re
import shlex

import pytest
import torch
import yaml

from accelerate.comm_hooks.averaging.hook_state import HookState
from accelerate.comm_hooks.config.environment import VARIABLES
from accelerate.comm_hooks.config.parsing import FIELDS, parse_config_section
from accelerate.comm_hooks.config.table import HOOKS, OPTIONS, STATE_KEYS
from accelerate.comm_hooks.runtime.stats import Stats, summarize
from accelerate.commands.comm_bench import comm_bench_command_parser
from accelerate.commands.launch import launch_command_parser

from .commands import ROOT
from .ranks import on_ranks


MANUAL = ROOT / "docs/source/comm_hooks"
PAGES = {path.stem: path.read_text() for path in sorted(MANUAL.glob("*.md"))}


def table(page, heading):
    """Returns the table rows under `heading` that start with a name in backticks, keyed by that name."""
    section = PAGES[page].split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in section.splitlines() if line[:3] == "| `"]
    return {row[0]: row[1:] for row in rows}


def blocks(language):
    return [block for text in PAGES.values() for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]


def test_settings():
    rows = table("reference", "Settings")
    expected = {field: [f"--ddp_{field}", VARIABLES[field]] for field in FIELDS}
    assert {field: row[:2] for field, row in rows.items()} == expected


def test_hooks_and_options():
    assert set(table("reference", "Hooks")) == set(HOOKS)
    defaults = {name: row[0] for name, row in table("reference", "Options").items()}
    assert defaults == {name: str(option.default) for name, option in OPTIONS.items()}


def test_statistics_format_and_bench_flags():
    stats = Stats(torch.device("cpu"))
    stats.extra_figures["auto_bits"] = 8
    assert set(table("statistics", "The keys")) == set(summarize([stats]))
    entry_keys = [*table("checkpoint_format", "Format 1"), "values"]
    assert entry_keys == [field.name for field in dataclasses.fields(HookState)]
    keys = "".join(re.findall(r"(?m)^\| Key in a checkpoint .*\n((?:\|.*\n)+)", "\n".join(PAGES.values())))
    assert set(re.findall(r"(?m)^\| `(\w+)` \|", keys)) == set(STATE_KEYS)
    flags = set(re.findall(r"\[(--\w+)", comm_bench_command_parser().format_usage()))
    assert set(table("comm_bench", "Flags")) == flags


def execute(source):
    names = {}
    exec(source, names)
    if "workload" in names:
        model, _, compute_loss = names["workload"](torch.device("cpu"))
        compute_loss(model).backward()


@pytest.mark.parametrize("source", blocks("python"), ids=range(len(blocks("python"))))
def test_python_examples_run(source):
    if "Trainer" in source:
        pytest.importorskip("transformers")
    on_ranks(execute, source)


def test_yaml_and_shell_examples_parse():
    assert all(parse_config_section(yaml.safe_load(block)["ddp_config"]) for block in blocks("yaml"))
    lines = "".join(blocks("bash") + blocks("console")).replace("\\\n", "").splitlines()
    commands = [shlex.split(line.removeprefix("$ ")) for line in lines if re.match(r"(\$ )?accelerate ", line)]
    assert commands
    for _, command, *words in commands:
        if command == "comm-bench":
            words = [*comm_bench_command_parser().parse_args(words).launcher_flags, "script.py"]
        launch_command_parser().parse_args(words)


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([\w.]*)(?:#([\w-]+))?\)", text):
            target = target or f"{page}.md"
            assert (MANUAL / target).exists(), (page, target)
            headings = re.findall(r"(?m)^#+ (.*)$", PAGES[target[:-3]]) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
