"""With a hook, `prepare` leaves what DDP's own broadcast would, and sends only the tensors that differ."""

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch import nn

from accelerate.comm_hooks.runtime.digests import digests

from ..models import Awkward
from ..ranks import bytes_written, counts_bytes, on_ranks
from ..training import accelerator_for, noise


def digest_of(tensor):
    return digests([tensor], torch.device("cpu")).item()


@pytest.mark.parametrize("size", [1, 7, 64, 2**18 + 13, 2**19])
def test_a_digest_notices_any_one_bit(size):
    generator = torch.Generator().manual_seed(size)
    values = torch.randint(256, (size + 1,), dtype=torch.uint8, generator=generator)[1:]
    found = {digest_of(values), digest_of(values.clone())}
    assert len(found) == 1
    bits = {*range(min(8 * size, 128)), 8 * size - 1, *torch.randint(8 * size, (50,), generator=generator).tolist()}
    for bit in bits:
        changed = values.clone()
        changed[bit // 8] ^= 1 << bit % 8
        found.add(digest_of(changed))
    assert len(found) == len(bits) + 1


@pytest.mark.parametrize("bit", [0, 31, 61, 62, 63])
def test_changes_of_one_bit_in_two_words_do_not_cancel_out(bit):
    words, mask = torch.zeros(40, dtype=torch.int64), torch.tensor(1) << bit
    pairs = torch.combinations(torch.arange(40))
    assert len({digest_of(words), *(digest_of(words.index_fill(0, pair, mask)) for pair in pairs)}) == len(pairs) + 1


@pytest.mark.parametrize("values", [noise((512, 512), 0), torch.eye(512), torch.arange(512**2).view(512, 512)])
def test_a_digest_notices_a_permutation_and_not_a_layout(values):
    swapped = values.clone()
    swapped[0, [0, 2]] = values[0, [2, 0]]
    others = [values, swapped, -values, values.flip(0), values.roll(2, 1), values.roll(128, 0), values.roll(256, 0)]
    assert len(set(map(digest_of, others))) == len(others)
    assert digest_of(values.T.contiguous().T) == digest_of(values)


def state_after_prepare(hook, broadcast_buffers):
    module, rank = Awkward(), dist.get_rank()
    module.norm, module.own = nn.BatchNorm1d(5), nn.Linear(3, 3)
    module.register_buffer("mask", torch.arange(11) == rank)
    module._ddp_params_and_buffers_to_ignore = ["own.bias"]
    with torch.no_grad():
        for tensor in (module.frozen, module.strided, module.own.bias, module.norm.num_batches_tracked):
            tensor += rank
        # The last rank alone differs, in one bit and by a permutation.
        if rank == dist.get_world_size() - 1:
            module.wide.weight.view(torch.int64)[3, 5] ^= 1
            module.transposed.copy_(module.transposed.flip(0))
    fields = {"comm_hook": hook, "broadcast_buffers": broadcast_buffers}
    return accelerator_for(fields).prepare(module).module.state_dict()


@pytest.mark.parametrize("broadcast_buffers", [True, False])
def test_the_result_is_that_of_ddps_own_broadcast(broadcast_buffers):
    ours, theirs = (on_ranks(state_after_prepare, hook, broadcast_buffers, size=3) for hook in ("bf16", "no"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert torch.equal(ours[0]["mask"], ours[2]["mask"]) == broadcast_buffers
    assert not torch.equal(ours[0]["own.bias"], ours[2]["own.bias"])


def bytes_of_prepare(hook):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(1000, 1000).requires_grad_(False), nn.Linear(1000, 500), nn.Linear(500, 10))
    module[2].weight.data += dist.get_rank()
    accelerator, before = accelerator_for(hook), bytes_written()
    accelerator.prepare(module)
    return bytes_written() - before


@counts_bytes
def test_only_what_differs_is_sent():
    assert 20_000 < on_ranks(bytes_of_prepare, "bf16")[0] < 0.01 * on_ranks(bytes_of_prepare, "no")[0]


def refusal(fault):
    module, is_odd = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)), dist.get_rank() == 1
    module.register_buffer("table", torch.zeros(3 + (is_odd and fault == "buffer")))
    if is_odd and fault == "shape":
        module[0].weight = nn.Parameter(torch.zeros(4, 6))
    if is_odd and fault == "count":
        module.append(nn.Linear(2, 2))
    with pytest.raises(RuntimeError) as caught:
        accelerator_for("bf16").prepare(module)
    return str(caught.value)


@parameterized.expand(
    [("shape", "`0.weight` differs. rank 0: shape [6, 4]"), ("count", "rank 0: 5; rank 1: 7"), ("buffer", "`table`")]
)
def test_every_rank_learns_how_the_models_differ(fault, words):
    assert all(words in error for error in on_ranks(refusal, fault))
