"""Both ways of sharding, with the core's settings and failures, the hooks and their checkpoints."""

import re
import signal
import sys
from unittest.mock import patch

import pytest
import torch
from parameterized import parameterized

from accelerate import Accelerator
from accelerate import DistributedDataParallelKwargs as Handler
from accelerate.commands.launch import launch_command_parser
from accelerate.local_sgd import LocalSGD
from accelerate.utils import DistributedType, ProjectConfiguration, is_torch_version

from ...checkpoint.runs import leg
from ...commands import validated
from ...config.setups import ON_CPUS, TWO_MACHINES, interview, posing_as, said_by_prepare
from ...ddp.checks import check_all_learn_of_a_kill, check_nothing_is_left, check_survivors_raise
from ...measuring import errors_beside_a_large_column, six_steps
from ...ranks import FUSED, THREE_BY_TWO, TWO_BY_TWO, UNEQUAL, count_of, counts_bytes, messages, on_new_ranks, on_ranks
from ...runtime.checks import (
    check_traffic,
    check_what_is_said,
    distance_between_paths,
    prepare_with_unlike_levels,
    said_on_an_unknown_device,
    weights_as_if_on_a_device,
)
from ...training import (
    DISTINCT_HOOKS,
    accumulation_error,
    fields_for,
    loss_on_batch,
    prepared_mlp,
    refusal,
    relative_error,
    the_same_everywhere,
    train,
)
from ..auto.searching import check_ranks_settle_together
from ..fsdp2.sharding import needs_hooks, prepared_net, under_fsdp2
from ..power_sgd.saving import (
    WARMING_UP,
    check_moves_between_layouts,
    files_in,
    load_and_save_alone,
    load_before_the_model,
    lose_a_rank,
    save_alone,
    through_dcp,
    train_beside_a_saver,
)
from ..quantization.traits import CODECS
from ..quantization.uneven import check_every_weight_learns, moved_without_a_gradient
from ..quantization.without_numba import train_without_numba_on


STATE, GRADIENTS = "shard_optimizer", "shard_gradients"
both_fields = pytest.mark.parametrize("field", [STATE, GRADIENTS])


def sharded(field, hook="no", **options):
    return fields_for(hook, options=options, **{field: True})


# Both the optimizer's state and the hook's are spread over the ranks.
def with_power_sgd(field):
    return {**WARMING_UP, field: True}


@both_fields
@pytest.mark.parametrize(
    "words, expected",
    [(["--ddp_{}"], "true"), (["--ddp-{}", "--cpu"], "true"), (["--ddp_{}", "false"], "false"), ([], None)],
)
def test_the_flag_needs_no_value(field, words, expected):
    words = [word.format(field.replace("_", "-") if "ddp-" in word else field) for word in words]
    args = launch_command_parser().parse_args([*words, "train.py", f"--ddp_{field}", "x"])
    assert (getattr(args, f"ddp_{field}"), args.training_script) == (expected, "train.py")
    assert args.training_script_args == [f"--ddp_{field}", "x"]


@both_fields
def test_the_field_is_true_or_false_and_no_argument_of_ddps(field):
    assert Handler(**{field: True}).to_kwargs() == {}
    with pytest.raises(ValueError, match="true or false"):
        Handler(**{field: "perhaps"})


@both_fields
def test_the_launcher_refuses_fsdp(field):
    with pytest.raises(ValueError, match="DDP only, and FSDP"):
        validated("--use_fsdp", f"--ddp_{field}", "train.py")


@both_fields
@pytest.mark.parametrize("kind, name", [(DistributedType.FSDP, "FSDP1"), (DistributedType.DEEPSPEED, "DeepSpeed")])
def test_other_strategies_refuse_it(field, kind, name, fresh_state):
    with pytest.raises(ValueError, match=f"DDP only, and {name}"):
        said_by_prepare(posing_as(kind, {field: True}))


@under_fsdp2
def prepare_under_fsdp2(field):
    with pytest.raises(ValueError, match="DDP only, and FSDP2"):
        prepared_net({field: True})


@needs_hooks
@both_fields
def test_every_rank_refuses_it_under_fsdp2(field):
    on_ranks(prepare_under_fsdp2, field)


@both_fields
def test_with_one_process_it_is_idle_and_the_optimizer_plain(field, fresh_state):
    accelerator, model = Accelerator(cpu=True, comm_hook={field: True}), torch.nn.Linear(2, 2)
    with messages() as said:
        _, optimizer = accelerator.prepare(model, torch.optim.LBFGS(model.parameters()))
    assert any(f"`ddp_{field}` is idle" in line for line in said) and type(optimizer.optimizer) is torch.optim.LBFGS


def test_without_a_hook_the_wizard_still_asks_what_to_send_within_a_machine(tmp_path):
    replies = [("communication hook?", "no"), ("shard", "yes"), ("within_node", "int8")]
    section, _ = interview(tmp_path, ON_CPUS, *TWO_MACHINES, *replies)
    assert section == {"ddp_shard_optimizer": True, "ddp_comm_state_option": {"within_node": "int8"}}


@both_fields
def test_ranks_must_agree_on_it_and_on_the_levels(field):
    assert all(
        re.search(f"rank 0: no hook with [^;]*{field}", error) for error in on_ranks(refusal, [{field: True}, {}])
    )
    on_ranks(prepare_with_unlike_levels, "no", **{field: True})


def start_local_sgd(field):
    accelerator, model, _ = prepared_mlp({field: True})
    with pytest.raises(ValueError, match="LocalSGD"):
        LocalSGD(accelerator, model, 2)


@both_fields
def test_local_sgd_is_refused(field):
    on_ranks(start_local_sgd, field)


def can_consolidate():
    choices = ({}, "int8", {STATE: True}, {GRADIENTS: True})
    return [hasattr(prepared_mlp(fields)[2], "consolidate_state_dict") for fields in choices]


def test_only_a_sharded_optimizer_offers_to_consolidate():
    assert on_ranks(can_consolidate)[0] == [False, False, True, True]


@parameterized.expand(
    [
        (THREE_BY_TWO, {GRADIENTS: True}, "Found 3 machines of 2 ranks, so ranks combine"),
        (TWO_BY_TWO, {STATE: True}, "Found 2 machines of 2 ranks, so ranks combine"),
        (2, sharded(GRADIENTS, within_node="int8"), "`within_node=int8` has no effect: it needs several machines"),
    ]
)
def test_what_was_found_is_said(layout, fields, words):
    check_what_is_said(layout, fields, words)


@counts_bytes
@pytest.mark.parametrize(
    "layout, fields, bits_within, bits_between",
    [
        (TWO_BY_TWO, sharded(GRADIENTS), 64, 32),
        (TWO_BY_TWO, sharded(GRADIENTS, within_node="int8"), 8.15 + 32, 32),
        (TWO_BY_TWO, sharded(GRADIENTS, within_node="flat"), 32, 64),
        (THREE_BY_TWO, sharded(GRADIENTS, "int4"), 64, 2 / 3 * (4.2 + 32)),
        # The hook's all-reduce, and then the weights.
        (TWO_BY_TWO, sharded(STATE, "fp16"), 32 + 16 + 32, 16 + 16),
    ],
)
def test_a_machine_sends_one_copy(layout, fields, bits_within, bits_between):
    check_traffic(layout, fields, bits_within, bits_between)


def stats_and_bytes(fields):
    return six_steps(fields)[1:]


@counts_bytes
@pytest.mark.parametrize(
    "field, hook, size, share_of_plain_ddps",
    [
        (GRADIENTS, "no", 2, 1),
        (GRADIENTS, "no", 4, 1),
        (GRADIENTS, "int8", 4, 0.63),
        (STATE, "no", 2, 1.5),
        (STATE, "int8", 2, 0.76),
    ],
)
def test_bytes_match_the_kernels_count(field, hook, size, share_of_plain_ddps):
    stats, written = on_ranks(stats_and_bytes, sharded(field, hook), size=size)[0]
    assert stats["bytes_sent"] == pytest.approx(written, rel=0.05)
    assert stats["bytes_sent"] / stats["bytes_plain_ddp"] == pytest.approx(share_of_plain_ddps, rel=0.03)


def test_the_worst_tensors_error_shows_in_sharded_gradients():
    starved, fed = (on_ranks(errors_beside_a_large_column, sharded(GRADIENTS, hook))[0] for hook in ("fp16", "int8"))
    assert starved["relative_error"] < 0.001 and starved["worst_tensor_error"] == pytest.approx(7 / 8, abs=0.05)
    assert 0.01 < fed["worst_tensor_error"] < 0.06


@parameterized.expand(
    [(GRADIENTS, hook, 3) for hook in DISTINCT_HOOKS]
    + [(GRADIENTS, "int1", 2), (GRADIENTS, "bf16", THREE_BY_TWO), (GRADIENTS, "int4", TWO_BY_TWO)]
    + [(STATE, "int4", 2), (STATE, "power_sgd", TWO_BY_TWO)]
)
def test_other_backends_paths_give_the_same_weights(field, hook, size):
    """The backend's reduce-scatter sums in the type that travels, and in an order of its own."""
    distances = on_ranks(distance_between_paths, sharded(field, hook), size=size)
    assert max(distances) <= (0 if hook.startswith("int") else 1e-5)


def test_two_levels_need_no_direct_sends():
    assert max(on_ranks(weights_as_if_on_a_device, sharded(GRADIENTS, "fp16"), size=THREE_BY_TWO)) < 1e-2


@both_fields
def test_without_streams_it_warns_that_a_save_may_time_out(field):
    assert "Saving" in on_ranks(said_on_an_unknown_device, {field: True}, "runtime.state_server")[0]


def where_state_is_loaded(fields, folder):
    accelerator = prepared_mlp(fields)[0]
    with (
        patch.object(Accelerator, "multi_device", True),
        patch("accelerate.accelerator.load_accelerator_state", return_value={}) as load,
    ):
        accelerator.load_state(folder)
    return {"cpu", "on_device"} & {argument for argument in load.call_args.args if isinstance(argument, str)}


@pytest.mark.parametrize("fields, place", [({STATE: True}, "cpu"), ({GRADIENTS: True}, "cpu"), ({}, "on_device")])
def test_a_sharded_optimizers_whole_state_never_reaches_a_device(fields, place, tmp_path):
    assert on_ranks(where_state_is_loaded, fields, str(tmp_path))[0] == {place}


@parameterized.expand(["interrupt", "exit", "raise"])
def test_survivors_raise(fault):
    check_survivors_raise(sharded(GRADIENTS), fault)


@pytest.mark.parametrize(
    "field, layout, fault",
    [(GRADIENTS, THREE_BY_TWO, "kill"), (GRADIENTS, TWO_BY_TWO, "kill_in_step"), (STATE, TWO_BY_TWO, "kill_in_step")],
)
def test_ranks_that_never_talk_to_a_killed_one_raise_too(field, layout, fault, tmp_path):
    check_all_learn_of_a_kill(sharded(field), layout, tmp_path, fault)


@both_fields
def test_no_thread_or_socket_is_left(field):
    check_nothing_is_left(sharded(field))


@both_fields
def test_all_ranks_settle_on_autos_choice_together(field):
    check_ranks_settle_together({}, **{field: True})


# With whole gradients, the hook does what it does without sharding.
@parameterized.expand([("int8", 2), ("int1", 3), ("int4", TWO_BY_TWO)])
def test_every_weight_learns_from_quantized_shards(hook, size):
    check_every_weight_learns(hook, size, least_ratio=1.3, shard_gradients=True)


@parameterized.expand([("int8", 2), ("int2", 2), ("int1", 3), ("int4", TWO_BY_TWO)])
def test_what_is_zero_on_every_rank_stays_zero_in_quantized_shards(hook, size):
    assert on_ranks(moved_without_a_gradient, hook, size=size, shard_gradients=True) == [[]] * count_of(size)


def test_ranks_with_and_without_numba_stay_identical():
    pytest.importorskip(FUSED)
    outcomes = on_new_ranks(train_without_numba_on, 1, [sharded(GRADIENTS, hook) for hook in CODECS])
    assert [code for code, _ in outcomes] == [0, 0], outcomes
    the_same_everywhere([weights for _, (weights, _) in outcomes])


@pytest.mark.parametrize(
    "fields, layouts",
    [
        (with_power_sgd(STATE), [TWO_BY_TWO, UNEQUAL, 2]),
        (sharded(GRADIENTS, "int4"), [TWO_BY_TWO, THREE_BY_TWO, UNEQUAL, 2, TWO_BY_TWO]),
    ],
)
def test_a_checkpoint_moves_between_layouts(fields, layouts, tmp_path):
    check_moves_between_layouts(fields, layouts, tmp_path)


@both_fields
def test_state_may_be_loaded_before_the_model_is_prepared(field, tmp_path):
    fields = with_power_sgd(field)
    on_ranks(leg, fields, range(4), save=tmp_path)
    resumed = on_ranks(load_before_the_model, tmp_path, fields)[0]
    assert relative_error(resumed, on_ranks(leg, fields, range(8))[0]["weights"]) < 1e-5


@both_fields
@pytest.mark.parametrize("way", ["helpers", "objects", "dicts"])
def test_dcp_resumes_exactly(field, way, tmp_path):
    assert on_ranks(through_dcp, sharded(field, "int4"), sharded(field, "int4"), way, tmp_path)[0] == (0, [])


@parameterized.expand(
    [(with_power_sgd(STATE), meanwhile) for meanwhile in ("train", "load", "free_memory", "end_training", "unwrap")]
    + [(sharded(GRADIENTS, "int4"), meanwhile) for meanwhile in ("train", "exit")]
)
def test_the_main_rank_saves_alone(fields, meanwhile):
    assert on_new_ranks(save_alone, fields, meanwhile, size=3) == [(0, None)] * 3


@both_fields
def test_a_rank_that_has_loaded_needs_no_peer_to_save(field):
    on_ranks(load_and_save_alone, with_power_sgd(field))


def save_after_a_death(field, folder):
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1)
    accelerator = lose_a_rank({field: True}, folder, project_config=project)
    if accelerator.is_main_process:
        before = files_in(folder)
        with pytest.raises(RuntimeError, match="rank 1 is gone"):
            accelerator.save_state(folder)
        assert before and files_in(folder) == before


@both_fields
def test_after_a_death_a_save_leaves_the_last_one(field, tmp_path):
    assert on_new_ranks(save_after_a_death, field, tmp_path, size=3) == [(0, None)] * 3


def on_entering(function, action):
    def watch(frame, event, argument):
        if event == "call" and frame.f_code.co_name == function:
            sys.setprofile(None)
            action()

    sys.setprofile(watch)


def signal_in_a_step(field, folder):
    accelerator, model, optimizer = prepared_mlp({field: True})
    train(accelerator, model, optimizer, range(2))

    def save(*arguments):
        with pytest.raises(RuntimeError, match="middle of an optimizer step"):
            accelerator.save_state(folder)
        refusals.append(arguments)

    refusals = []
    signal.signal(signal.SIGTERM, save)
    on_entering("_init_group", lambda: signal.raise_signal(signal.SIGTERM))
    train(accelerator, model, optimizer, range(1))
    assert optimizer.state_dict()["state"][0]["step"] == 3
    signal.signal(signal.SIGINT, signal.default_int_handler)
    on_entering("_init_group", lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(accelerator, model, optimizer, range(1))
    save()
    assert len(refusals) == 2
    return files_in(folder)


@both_fields
def test_a_save_in_mid_step_says_at_once_why_it_cannot(field, tmp_path):
    assert on_new_ranks(signal_in_a_step, field, tmp_path) == [(0, {})] * 2


def interrupt_at_the_start_of_a_step(field, folder):
    """Rank 1 is interrupted before its step, which the main rank is by then waiting in."""
    accelerator, model, optimizer = prepared_mlp({field: True})
    train(accelerator, model, optimizer, range(2))
    try:
        accelerator.backward(loss_on_batch(model, 2))
        if not accelerator.is_main_process:
            raise KeyboardInterrupt
        optimizer.step()
    except BaseException:
        accelerator.save_state(folder)
        raise


@both_fields
def test_a_step_that_has_only_waited_for_a_peer_leaves_the_state_fit_to_save(field, tmp_path):
    assert "has exited" in on_new_ranks(interrupt_at_the_start_of_a_step, field, tmp_path)[0][1]
    assert torch.load(tmp_path / "optimizer.bin")["state"][0]["step"] == 2


@both_fields
def test_a_save_on_another_thread_is_of_one_step_and_does_not_change_training(field):
    (beside, steps), (alone, _) = (on_ranks(train_beside_a_saver, {field: True}, saves)[0] for saves in (True, False))
    assert torch.equal(beside, alone) and all(len(numbers) == 1 for numbers in steps)


@pytest.mark.parametrize("field", ["shard_optimizer", "shard_gradients"])
@pytest.mark.parametrize("hook, view", [("int4", False), ("int1", True), ("fp16", False)])
def test_a_sum_of_synchronised_passes_is_as_accurate_as_one_that_is_sent_once(hook, view, field):
    fields = fields_for(hook, gradient_as_bucket_view=view, **{field: True})
    once, each, halving = on_ranks(accumulation_error, fields)[0]
    assert 1e-5 < each < 1.3 * once and halving < 1.3 * once


def finalize_by_hand(fields):
    accelerator, model, _ = prepared_mlp(fields)
    model.require_manual_backward_finalization = True
    loss_on_batch(model, 0).backward()
    model.finalize_backward()
    return accelerator.comm_stats()["steps"]


@pytest.mark.skipif(is_torch_version("<", "2.16"), reason="uses what torch 2.16 has added")
def test_only_sharded_gradients_refuse_to_be_finalized_by_hand():
    assert on_ranks(finalize_by_hand, fields_for("bf16", shard_optimizer=True)) == [1, 1]
    with pytest.raises(AssertionError, match="turn `require_manual_backward_finalization` off"):
        on_ranks(finalize_by_hand, {"shard_gradients": True})
