import json
import warnings

import pytest

from accelerate.commands.config.config_args import load_config_from_file

from ..commands import launch_arguments


TIDY = "distributed_type: MULTI_CPU\nuse_cpu: true\nnum_processes: 2\nmixed_precision: 'no'\n"
TYPED = 'distributed_type: multi_cpu\nuse_cpu: "True"\nnum_processes: " 2"\nmixed_precision: off  \n'
AS_JSON = json.dumps(
    {"distributed_type": " Multi-CPU", "use_cpu": "yes", "num_processes": "2", "mixed_precision": "NO"}
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "name, text", [("a.yaml", TYPED), ("a.yaml", TYPED.replace("\n", "\r\n")), ("a.json", AS_JSON)]
)
def test_a_file_as_typed_equals_the_tidy_one(name, text, encoding, tmp_path):
    (tmp_path / "tidy.yaml").write_text(TIDY)
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert load_config_from_file(str(tmp_path / name)) == load_config_from_file(str(tmp_path / "tidy.yaml"))


def test_bare_words_and_numbers_keep_their_meaning(tmp_path):
    (tmp_path / "a.yaml").write_text("distributed_type: NO\ngpu_ids: 0\ndynamo_config:\n  dynamo_backend: no\n")
    config = load_config_from_file(str(tmp_path / "a.yaml"))
    assert (config.distributed_type, config.gpu_ids, config.dynamo_config) == ("NO", "0", {"dynamo_backend": "NO"})


@pytest.mark.parametrize(
    "text, words",
    [
        ("", "key: value"),
        ("a: [", "Cannot read"),
        ("a: &a [*a]", "holds itself"),
        ("ddp_config: &a {ddp_comm_hook: *a}", "holds itself"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "aliases expand"),
        ("a0: &a0 {x: y}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)), "expand"),
        ("a: " + "[" * 2000, "nested too deeply"),
        ("\xff\x00", "Cannot read"),
    ],
)
def test_an_unreadable_file_is_named(text, words, tmp_path):
    (tmp_path / "bad.yaml").write_bytes(text.encode("latin-1"))
    with pytest.raises(ValueError, match=words) as caught:
        load_config_from_file(str(tmp_path / "bad.yaml"))
    assert "bad.yaml" in str(caught.value)


def test_a_plain_alias_works(tmp_path):
    assert launch_arguments("num_processes: &n 2\nnum_machines: *n", "", tmp_path).num_machines == 2


@pytest.mark.parametrize(
    "text, flag, key",
    [
        ("num_processes: $N", "--num_processes 2", "num_processes"),
        ("num_processes: 2\nmain_process_port: None", "--main_process_port 1234", "main_process_port"),
        ("num_processes: 2\nnum_machines: 2\nmachine_rank: $NODE_RANK", "--machine_rank 0", "machine_rank"),
        ("num_processes: 2\ndebug: <fill in>", "--debug", "debug"),
    ],
)
def test_a_placeholder_is_refused_unless_a_flag_replaces_it(text, flag, key, tmp_path):
    assert getattr(launch_arguments(text, flag, tmp_path), key) == int([*flag.split(), 1][1])
    with pytest.raises(ValueError, match=f"a.yaml.*`{key}`.*--{key}"):
        launch_arguments(text, "", tmp_path)


def test_a_placeholder_that_nothing_reads_is_ignored(tmp_path):
    arguments = launch_arguments("num_processes: 1\nmachine_rank: $RANK\nmain_process_port: None", "", tmp_path)
    assert (arguments.machine_rank, arguments.main_process_port) == (0, None)


@pytest.mark.parametrize("name", ["old.yaml", "old.json"])
@pytest.mark.parametrize(
    "old, kind, words",
    [
        ({"distributed_type": "MULTI_CPU", "ipex_config": {"ipex": False}}, "MULTI_CPU", "`ipex_config` is ignored"),
        ({"distributed_type": "MULTI_GPU", "tp_config": {}}, "MULTI_GPU", "`tp_config` is ignored"),
        (
            {"distributed_type": "FSDP", "fsdp_config": {"fsdp_backward_prefetch_policy": "BACKWARD_PRE"}},
            "FSDP",
            "now called",
        ),
        (
            {"distributed_type": "MULTI_CPU", "mpirun_config": {"mpirun_ccl": "1"}},
            "MULTI_CPU",
            "`mpirun_ccl` is ignored",
        ),
        ({"distributed_type": "TPU"}, "XLA", "`distributed_type: TPU` is read as `XLA`"),
        ({"distributed_type": "MPS"}, "NO", "is read as `NO`"),
    ],
)
def test_a_file_of_an_earlier_release_loads_and_says_what_is_ignored(name, old, kind, words, tmp_path):
    (tmp_path / name).write_text(json.dumps({**old, "num_processes": 3}))
    with warnings.catch_warnings(record=True, action="default") as caught:
        config = load_config_from_file(str(tmp_path / name))
    assert (config.distributed_type, config.num_processes) == (kind, 3)
    assert [words in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("blank", ["", "null", "''"])
def test_a_blank_number_is_a_missing_one(blank, tmp_path):
    text = f"use_cpu: true\nnum_machines: {blank}\nmachine_rank: {blank}\nnum_processes: "
    arguments = launch_arguments(f"{text}2", "", tmp_path)
    assert (arguments.num_machines, arguments.machine_rank) == (1, 0)
    with pytest.raises(ValueError, match="pass in `--num_processes`"):
        launch_arguments(text + blank, "", tmp_path)
