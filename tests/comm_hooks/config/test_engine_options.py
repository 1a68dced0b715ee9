"""The options `exclude` and `within_node`, as users set them."""

from parameterized import parameterized

from accelerate import DistributedDataParallelKwargs as Handler
from accelerate.utils import patch_environment

from .setups import ON_CPUS, TWO_MACHINES, interview


@parameterized.expand(
    [
        "exclude=a,b,within_node=flat",
        '{"exclude": ["b", "a"], "within_node": "flat"}',
        ({"exclude": "a b", "Within-Node": "FLAT"},),
    ]
)
def test_forms_of_patterns(options):
    settings = Handler(comm_hook="fp16", comm_state_option=options).comm_settings()
    assert settings.options == {"exclude": ["a", "b"], "within_node": "flat"}


def test_within_node_outlives_the_hook_and_options_that_it_came_with():
    with patch_environment(
        accelerate_ddp_comm_hook="fp16", accelerate_ddp_comm_state_option="exclude=a,within_node=flat"
    ):
        given = [
            {"comm_hook": "bf16"},
            {"comm_state_option": "exclude=b"},
            {"comm_state_option": {"within_node": "bf16"}},
        ]
        options = [Handler(**fields).comm_settings().options for fields in given]
    assert options == [{"within_node": "flat"}, {"exclude": ["b"], "within_node": "flat"}, {"within_node": "bf16"}]


def test_the_wizard_asks_for_both_on_several_machines(tmp_path):
    hook = [("communication hook?", "yes"), ("Which communication hook", "fp16"), ("exclude", "wte, lm_head")]
    section, _ = interview(tmp_path, ON_CPUS, *TWO_MACHINES, *hook, ("within_node", "bf16"))
    options = {"exclude": ["lm_head", "wte"], "within_node": "bf16"}
    assert section == {"ddp_comm_hook": "fp16", "ddp_comm_state_option": options}
    assert not [question for question in interview(tmp_path, ON_CPUS, *hook)[1] if "within_node" in question]
