"""Once `auto` has chosen no hook, buckets on gloo go by DDP's own all-reduce."""

import pytest
import torch

from ...models import Awkward
from ...ranks import on_ranks
from ...training import accelerator_for, bucket_hook_of, mlp, the_same_everywhere, train, weights_of


def weights_after_seven_steps(fields, make_model):
    accelerator, model = accelerator_for({**fields, "bucket_cap_mb": 0.001}), make_model()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    train(accelerator, model, optimizer, range(7))
    if fields:
        stats, hook = accelerator.comm_stats(), bucket_hook_of(model)
        assert len(hook._plain.started) == len(hook.layouts) - 2 > 0
        assert stats["steps"] == 7 and 0.95 < stats["compression_ratio"] <= 1
    return weights_of(model)


@pytest.mark.parametrize("size, make_model", [(2, mlp), (3, mlp), (2, Awkward)])
def test_the_weights_are_those_of_plain_ddp(size, make_model):
    pinned = {"comm_hook": "auto", "comm_state_option": {"pin": "no"}}
    ours, plain = (
        the_same_everywhere(on_ranks(weights_after_seven_steps, fields, make_model, size=size))
        for fields in (pinned, {})
    )
    # Plain DDP multiplies by a third where a hook divides by three.
    assert (ours - plain).abs().max() <= (0 if size == 2 else 1e-4)
