"""`attach` on a DDP model, with no `Accelerator`."""

import gc
import io
import os
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from accelerate import DistributedDataParallelKwargs, comm_hooks
from accelerate.comm_hooks import attach

from .ranks import messages, on_ranks
from .training import accelerator_for, flat, gradients_of, loss_on_batch, mlp, relative_error, the_same_everywhere


def gradient(model):
    model.zero_grad()
    loss_on_batch(model, 0).backward()
    return flat(gradients_of(model))


def test_the_public_names():
    assert comm_hooks.__all__ == ["Handle", "all_reduce", "attach"]
    assert all(callable(getattr(comm_hooks, name)) for name in comm_hooks.__all__)


def beside_prepare(compiled):
    model = DistributedDataParallel(mlp())
    with messages() as said:
        handle = attach(torch.compile(model, backend="eager") if compiled else model, "BF16", comm_state=1)
    with messages() as said_by_prepare:
        accelerator = accelerator_for({"comm_hook": "bf16", "comm_state": 1})
        prepared = accelerator.prepare(mlp())
    assert said == said_by_prepare and torch.equal(gradient(model), gradient(prepared))
    assert isinstance(handle, comm_hooks.Handle)
    stats, expected = handle.stats(reset=True), accelerator.comm_stats()
    assert stats.keys() == expected.keys() and stats["bytes_sent"] == expected["bytes_sent"]
    assert stats["compression_ratio"] > 1.9 and stats["steps"] == 1 and handle.stats()["steps"] == 0
    return said


@pytest.mark.parametrize("compiled", [False, True])
def test_it_does_what_prepare_does(compiled):
    (line, warning), others = on_ranks(beside_prepare, compiled)
    assert line.startswith("DDP communication hook: bf16") and "`comm_state` has no effect" in warning and not others


def errors_over_a_life():
    model, earlier_threads = DistributedDataParallel(mlp()), set(threading.enumerate())

    def new_workers():
        """The ranks are shared, so threads of earlier tests may start or end meanwhile."""
        return [each for each in set(threading.enumerate()) - earlier_threads if each.name == "comm-hook"]

    exact, errors = gradient(model), []
    first = attach(model, "bf16")
    errors.append(relative_error(gradient(model), exact))
    second = attach(model, "fp16")
    errors.append(relative_error(gradient(model), exact))
    assert len(new_workers()) == 1
    for _ in range(2):
        second.close()
    with messages() as said:
        errors.append(relative_error(gradient(model), exact))
        torch.optim.SGD(model.parameters(), 0).step()
    assert not new_workers() and not said
    assert first.stats()["steps"] == second.stats()["steps"] == 1
    attach(model, "bf16")
    gc.collect()
    return [*errors, relative_error(gradient(model), exact)]


def test_a_hook_may_be_replaced_and_closed_and_outlives_its_handle():
    bf16, fp16, closed, again = the_same_everywhere(on_ranks(errors_over_a_life))
    assert closed == 0 and 5e-5 < fp16 < 1e-3 < bf16 < 1e-2 and again == bf16


def counted(hook):
    handle = attach(model := DistributedDataParallel(mlp()), hook)
    gradient(model)
    handle.close()
    gradient(model)
    return handle.stats()


@pytest.mark.parametrize("hook, is_counted", [("no", True), (allreduce_hook, False)])
def test_plain_ddp_and_a_users_hook_are_measured_until_closed(hook, is_counted):
    stats = on_ranks(counted, hook)[0]
    assert stats["steps"] == 1 and stats["wait_seconds"] > 0
    assert stats["bytes_sent"] == stats["bytes_plain_ddp"] * is_counted and stats["bytes_plain_ddp"] > 0


def from_variables():
    os.environ.update(ACCELERATE_DDP_COMM_HOOK="fp16", ACCELERATE_DDP_COMM_STATE_OPTION="exclude=*")
    ratios = []
    for hook, fields in [(None, {}), (None, {"comm_state_option": {}}), ("bf16", {})]:
        handle = attach(model := DistributedDataParallel(mlp()), hook, **fields)
        gradient(model)
        ratios.append(round(handle.stats()["compression_ratio"]))
    return ratios


def test_what_python_leaves_out_follows_the_variables():
    assert on_ranks(from_variables)[0] == [1, 2, 2]


def refusal(arguments_by_rank):
    hook, fields = arguments_by_rank[dist.get_rank()]
    model = DistributedDataParallel(mlp())
    with pytest.raises(ValueError) as caught:
        attach(model, hook, **fields)
    the_same_everywhere(accelerator_for({}).gather(gradient(model)[None]))
    return str(caught.value)


@pytest.mark.parametrize(
    "second_rank, words",
    [
        (("bf16", {}), "rank 0: fp16; rank 1: bf16"),
        (("fp61", {}), "Did you mean `fp16`"),
        (("fp16", {"comm_state_options": {}}), "Did you mean `comm_state_option`"),
        (("fp16", {"bucket_cap_mb": 4}), "Pass it to `DistributedDataParallel`"),
        (("fp16", {"find_unused_parameters": True}), "Pass it to `DistributedDataParallel`"),
    ],
)
def test_every_rank_raises_and_the_model_still_trains(second_rank, words):
    assert all(words in error for error in on_ranks(refusal, [("fp16", {}), second_rank]))


def unfit_models():
    with pytest.raises(TypeError, match="Sequential. Wrap it first"):
        attach(mlp(), "fp16")
    model = DistributedDataParallel(mlp())
    model.register_comm_hook(None, allreduce_hook)
    with pytest.raises(ValueError, match="has a communication hook already"):
        attach(model, "fp16")


def test_a_model_that_cannot_take_a_hook_is_refused():
    on_ranks(unfit_models)


def in_subgroups():
    groups = [dist.new_group([0]), dist.new_group([1, 2])]
    model = DistributedDataParallel(mlp(), process_group=groups[dist.get_rank() > 0])
    with messages() as said:
        handle = attach(model, "fp16")
    return gradient(model).sum().item(), round(handle.stats()["compression_ratio"]), said


def test_each_subgroup_averages_and_speaks_for_itself():
    alone, first, second = on_ranks(in_subgroups, size=3)
    assert alone[1] == 1 and "is idle" in alone[2][0]
    assert alone[0] != first[0] and first[:2] == second[:2] and first[1] == 2 and len(first[2]) == 1 and not second[2]


def stateless_round_trip():
    handle = attach(model := DistributedDataParallel(mlp()), "fp16")
    torch.save(handle.state_dict(), file := io.BytesIO())
    with messages() as said:
        handle.load_state_dict(saved := torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    with pytest.raises(ValueError, match="damaged"):
        handle.load_state_dict(model.state_dict())
    return saved, said


def test_a_hook_without_state_saves_and_loads_nothing():
    assert on_ranks(stateless_round_trip)[0] == ({"format": 1, "models": []}, [])


def registered_by_a_subclass():
    class Doubling(DistributedDataParallelKwargs):
        def register_comm_hook(self, model):
            super().register_comm_hook(model)
            model.register_comm_hook(
                None, lambda _, bucket: allreduce_hook(None, bucket).then(lambda f: f.value() * 2)
            )

    model = accelerator_for(None, kwargs_handlers=[Doubling()]).prepare(mlp())
    return relative_error(gradient(model), 2 * gradient(DistributedDataParallel(mlp())))


def test_a_handlers_subclass_may_register_its_own_hook():
    assert on_ranks(registered_by_a_subclass) == [0, 0]
