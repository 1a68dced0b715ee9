"""`comm_report` on real ranks."""

import re
import time

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

from accelerate.comm_hooks import attach

from ...commands import launch, run
from ...ranks import messages, on_ranks
from ...training import accelerator_for, loss_on_batch, mlp, prepared_mlp, train, weights_of
from ..watchdog import scripts
from ..watchdog.cluster import Cluster
from .reports import PAUSE, REPORT, last_report, reports_in


MLP_BYTES = sum(parameter.nbytes for parameter in mlp().parameters())


def trained(fields, steps=16):
    with messages() as said:
        accelerator, model, optimizer = prepared_mlp(fields)
        train(accelerator, model, optimizer, range(steps))
        last_report(accelerator)
    return weights_of(model), reports_in(said)


@parameterized.expand(
    [
        ({}, 3, "plain DDP", 4 / 3),
        ({"comm_hook": "fp16"}, 2, "fp16", 0.5),
        ({"shard_gradients": True}, 2, "plain DDP", 1),
        ({"comm_hook": allreduce_hook}, 2, "your own hook", None),
    ]
)
def test_it_prints_twice_on_the_main_rank_and_changes_no_bit(fields, size, under, share):
    (plain, silence), *_ = on_ranks(trained, fields, size=size)
    (weights, reports), *others = on_ranks(trained, {**fields, **REPORT}, size=size)
    assert torch.equal(weights, plain) and not silence and not any(said for _, said in others)
    assert len(reports) == 2 and all(f"under {under}:" in report for report in reports)
    sent = [1000 * float(amount) / MLP_BYTES for amount in re.findall(r"sends (\S+) kB", reports[1])]
    assert sent == ([pytest.approx(share, rel=0.02)] if share else [])


def test_under_local_steps_it_covers_whole_periods():
    fields = {"sync_every": 16, "comm_state_option": "start_localSGD_iter=0", **REPORT}
    (report,) = on_ranks(trained, fields, 19)[0][1][-1:]
    assert "100% of these steps were local" in report
    assert "steps 4 to 19, under plain DDP with sync_every=16" in report
    assert 1000 * float(re.findall(r"sends (\S+) kB", report)[0]) == pytest.approx(MLP_BYTES / 16, rel=0.1)
    assert "needs a whole period of 16" in on_ranks(trained, {"sync_every": 16, **REPORT}, 12)[0][1][0]


def attached_twice():
    """The reports printed before and by each `close`."""
    model = nn.parallel.DistributedDataParallel(mlp())
    optimizer, counts = torch.optim.SGD(model.parameters()), []
    for hook in ("bf16", "no"):
        with messages() as during:
            handle = attach(model, hook, comm_report=True)
            for step in range(6):
                loss_on_batch(model, step).backward()
                optimizer.step()
            dist.barrier()
        with messages() as at_close:
            handle.close()
            handle.close()
        counts.append((reports_in(during), [report.splitlines()[0] for report in reports_in(at_close)]))
    return counts


def test_without_an_accelerator_each_handle_reports_when_it_is_closed():
    main, other = on_ranks(attached_twice)
    assert main == [([], [f"Communication report, steps 4 to 6, under {under}:"]) for under in ("bf16", "plain DDP")]
    assert other == [([], [])] * 2


def test_a_short_run_and_a_search_say_that_they_were_too_short():
    assert "3 optimizer steps" in on_ranks(trained, REPORT, 3)[0][1][0]
    assert "too few" in on_ranks(trained, {"comm_hook": "auto", **REPORT}, 6)[0][1][0]


class Checkpointed(nn.Module):
    """Its last gradient comes in an inner backward pass, as that of LoRA under reentrant checkpoints does."""

    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(), mlp()

    def forward(self, inputs):
        return self.second(checkpoint(self.first, inputs.detach().requires_grad_(), use_reentrant=True))


def with_a_late_rank(make_model, late):
    accelerator, model = accelerator_for(REPORT), make_model()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    with messages() as said:
        for step in range(8):
            loss = loss_on_batch(model, step)
            # Between the passes, or DDP's own broadcast in forward could absorb it.
            time.sleep(PAUSE * (dist.get_rank() == late))
            loss.backward()
            with torch.no_grad():
                loss_on_batch(model, step)
            optimizer.step()
        last_report(accelerator)
    return reports_in(said), accelerator.comm_stats()


@parameterized.expand([(mlp, 0), (Checkpointed, 1)])
def test_the_late_rank_is_named(make_model, late):
    results = on_ranks(with_a_late_rank, make_model, late)
    assert f"Rank {late} is slow" in results[0][0][0]
    assert results[1 - late][1]["steps"] == 8 and results[1 - late][1]["wait_seconds"] > 4 * PAUSE


def accumulating(syncs_each_batch):
    """Two optimizers share the model, and the script resets the statistics as it likes."""
    accelerator, model = accelerator_for(REPORT, gradient_accumulation_steps=3), mlp()
    accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = syncs_each_batch
    halves = [torch.optim.SGD(part.parameters()) for part in (model[:3], model[3:])]
    model, *optimizers = accelerator.prepare(model, *halves)
    with messages() as said:
        for batch in range(3 * 7):
            with accelerator.accumulate(model):
                accelerator.backward(loss_on_batch(model, batch))
                accelerator.comm_stats(reset=True)
                for optimizer in optimizers:
                    optimizer.step()
        last_report(accelerator)
    return reports_in(said)


@pytest.mark.parametrize("syncs_each_batch, exchanges", [(False, 1), (True, 3)])
def test_a_step_is_one_of_the_optimizers(syncs_each_batch, exchanges):
    (report,) = on_ranks(accumulating, syncs_each_batch)[0]
    assert "steps 4 to 7," in report and f"{exchanges * MLP_BYTES / 1e3:.1f} kB" in report


def with_uneven_inputs():
    accelerator, model, optimizer = prepared_mlp(REPORT)
    with messages() as said:
        with accelerator.join_uneven_inputs([model], even_batches=False):
            train(accelerator, model, optimizer, range(8 if dist.get_rank() else 16))
        last_report(accelerator)
    return reports_in(said)


def test_a_rank_that_has_run_out_of_inputs_holds_nothing_up():
    assert ["steps 4 to 8," in report for report in on_ranks(with_uneven_inputs)[0]] == [True, True]


def asked_on_one_rank():
    with pytest.raises(ValueError, match="rank 1: no hook with comm_report"):
        prepared_mlp({"comm_report": dist.get_rank() == 1})


def test_the_ranks_must_agree():
    on_ranks(asked_on_one_rank)


SCRIPT = """
import accelerate, torch
accelerator, model = accelerate.Accelerator(), torch.nn.Linear(500, 500)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
for _ in range(20):
    accelerator.backward(model(torch.ones(500, device=accelerator.device)).sum())
    optimizer.step()
del model, optimizer, accelerator
"""


@pytest.mark.slow
def test_the_bare_flag_on_a_script_that_just_ends(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    output = run(launch("--cpu", "--num_processes", 2, "--ddp_comm_report", tmp_path / "train.py"))
    assert len(re.findall(r"steps 4 to \d+, under plain DDP:\n.*% for the link.*\n.* 1.0 MB", output)) == 2


def _get_num_items_in_batch(accelerator):
    """Has the name of Trainer's method."""
    time.sleep(PAUSE * dist.get_rank())
    accelerator.gather(torch.ones(1))


def gathering():
    accelerator, model, optimizer = prepared_mlp(REPORT)
    with messages() as said:
        for step in range(8):
            _get_num_items_in_batch(accelerator)
            # It calls `gather`, whose time must not count twice.
            accelerator.pad_across_processes(torch.ones(1))
            train(accelerator, model, optimizer, [step])
        last_report(accelerator)
    return reports_in(said)


def test_it_times_the_scripts_collectives_and_knows_trainers():
    (report,) = on_ranks(gathering)[0]
    assert re.search(r"own collectives take \d+% of it, of which \d+% is Trainer's count of tokens", report)


def test_it_names_the_interface_with_its_rating_and_the_rate_reached(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.slow_down(20)
        cluster.start_ranks(scripts.train, REPORT, {}, "DDP", None, 256)
        cluster.assert_healthy()
        rate = re.search(r"at least (\S+) Mbit/s on the interface wire, which is rated at 10,000", cluster.log(0))
    assert 0 < float(rate[1]) < 30
