import json

import pytest

from accelerate.commands.config.config_args import load_config_from_file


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
        (TIDY.replace("2", "two"), "num_processes"),
        ("\xff\x00", "Cannot read"),
    ],
)
def test_an_unreadable_file_is_named(text, words, tmp_path):
    (tmp_path / "bad.yaml").write_bytes(text.encode("latin-1"))
    with pytest.raises(ValueError, match=words) as caught:
        load_config_from_file(str(tmp_path / "bad.yaml"))
    assert "bad.yaml" in str(caught.value)
