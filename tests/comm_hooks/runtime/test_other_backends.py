"""
The paths that other backends take: the calling thread, DDP's own group, and the backend's all-to-all and all-gather.
The collectives are real, and gloo's. Only the hooks' question whether this is gloo gets another answer.
"""

import math

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from accelerate.comm_hooks import attach
from accelerate.comm_hooks.codecs.base import Codec
from accelerate.comm_hooks.collectives.segment import Segment
from accelerate.comm_hooks.collectives.selection import make_collective
from accelerate.comm_hooks.config.table import HOOKS
from accelerate.comm_hooks.runtime.executor import run_overlapped
from accelerate.comm_hooks.runtime.topology import Topology
from accelerate.comm_hooks.runtime.transport import Transport

from ..properties import ANY_TYPE, given, st
from ..ranks import THREE_BY_TWO, TWO_BY_TWO, count_of, messages, on_ranks
from ..training import ALL_HOOKS, DISTINCT_HOOKS, ERROR, bucket_hook_of, fields_for, loss_on_batch, mlp, prepared_mlp
from .checks import as_if_not_gloo, distance_between_paths, weights_as_if_on_a_device


CODECS = [name for name in ("no", *ALL_HOOKS) if issubclass(HOOKS[name].implementation(), Codec)]


@parameterized.expand([(hook, 2) for hook in ALL_HOOKS] + [(hook, 3) for hook in DISTINCT_HOOKS])
def test_both_paths_give_the_same_weights(hook, size):
    assert on_ranks(distance_between_paths, fields_for(hook), size=size) == [0] * count_of(size)


@parameterized.expand(DISTINCT_HOOKS)
def test_in_two_levels_both_paths_differ_only_by_the_rounding_of_sums(hook):
    """The backend's reduce-scatter sums in the type that travels."""
    distances = on_ranks(distance_between_paths, fields_for(hook, options={"within_node": "exact"}), size=TWO_BY_TWO)
    assert max(distances) <= (ERROR[hook] / 10 if hook in ("fp16", "bf16") else 1e-5)


def test_two_levels_need_no_direct_sends():
    assert max(on_ranks(weights_as_if_on_a_device, fields_for("fp16"), size=THREE_BY_TWO)) < 1e-2


class Collectives(TorchDispatchMode):
    """
    Lists each collective with the size of its group, and checks where its buffers and their shards start. As
    `TORCH_NCCL_NAN_CHECK` does, it looks for NaN in what is summed, after filling each new buffer with NaN.
    """

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            name, group = operator.overloadpacket.__name__.strip("_"), args[1 + ("allreduce" not in str(operator))]
            size = dist.ProcessGroup.unbox(group).size()
            tensors = [each for each in tree_leaves(args[:2]) if isinstance(each, torch.Tensor)]
            assert all(tensor.data_ptr() % 16 == 0 for tensor in tensors), name
            assert name == "allreduce" or min(each.nbytes for each in tensors) % (16 * size ** ("toall" in name)) == 0
            assert "reduce" not in name or not tensors[-1].isnan().any(), name
            self.seen.add((name, size))
        result = operator(*args, **(kwargs or {}))
        return result.fill_(255) if "new_empty" in str(operator) and result.dtype == torch.uint8 else result


def collectives_of(hook, within_node, parameters):
    """Those of connecting, and those of all three operations on `parameters`, with a gap before each."""
    size, segments, offset = dist.get_world_size(), [], 0
    for key, (shape, _, strides) in enumerate(parameters):
        bounds = tuple(math.prod(shape) * edge // size for edge in range(size + 1))
        segments.append(Segment(offset := offset + 1, shape, key, strides == "strided", bounds))
        offset += math.prod(shape)
    with as_if_not_gloo():
        transport = Transport(dist.group.WORLD, Topology.discover(dist.group.WORLD, torch.device("cpu")))
        collective, found = make_collective(transport, HOOKS[hook].implementation()(), within_node=within_node), {}
        if transport.topology.is_hierarchical:
            assert [level.size for level in transport.levels] == [size // 2, 2]
        for method in ("connect", "all_reduce", "reduce_scatter", "all_gather"):
            arguments = () if method == "connect" else (torch.ones(offset, dtype=parameters[0][1]), tuple(segments))
            with Collectives() as watch:
                run_overlapped(getattr(collective, method)(*arguments) or ())
            found[method] = watch.seen
    return found


@pytest.mark.parametrize("size", [3, TWO_BY_TWO])
@given(hook=st.sampled_from(CODECS), within_node=st.sampled_from(["auto", "exact", "bf16"]), parameters=ANY_TYPE)
def test_every_message_and_shard_starts_on_16_bytes_and_all_to_all_is_connected(size, hook, within_node, parameters):
    connected, *used = on_ranks(collectives_of, hook, within_node, parameters, size=size)[0].values()
    assert all(used) and {each for each in set().union(*used) if each[0] == "alltoall_base"} <= connected


def test_16_bit_hooks_use_the_backends_own_collectives_and_two_levels_only_if_asked():
    parameters = [((64, 64), torch.float32, "dense")]
    default, asked = (on_ranks(collectives_of, "bf16", way, parameters, size="ababab")[0] for way in ("auto", "exact"))
    scatter, gather = ({(name, 3), (name, 2)} for name in ("reduce_scatter_base", "allgather"))
    assert (default["connect"], default["all_reduce"]) == (set(), {("allreduce", 6)})
    assert default["reduce_scatter"] == scatter and asked["all_reduce"] == scatter | gather


def plain_bytes_between_nodes(hook):
    with as_if_not_gloo(), messages() as said:
        model = DistributedDataParallel(mlp())
        handle = attach(model, hook)
    loss_on_batch(model, 0).backward()
    stats = handle.stats()
    plain = stats["bytes_between_nodes"] * stats["compression_ratio_between_nodes"]
    return plain / sum(parameter.nbytes for parameter in model.parameters()), " ".join(said)


@parameterized.expand(["no", "bf16"])
def test_the_baseline_between_two_machines_is_a_tree_which_sends_one_copy_each_way(hook):
    copies, said = zip(*on_ranks(plain_bytes_between_nodes, hook, size=TWO_BY_TWO))
    assert sum(copies) == pytest.approx(2, rel=1e-3)
    assert hook == "no" or "the backend's own all-reduce" in said[0]


def buckets_after_a_failure():
    with as_if_not_gloo():
        model = prepared_mlp(fields_for("fp16"))[1]
    for step in range(2):
        loss_on_batch(model, step).backward()
    bucket_hook_of(model).averager.reduce = lambda bucket: 1 / 0
    reached = []
    next(model.parameters()).register_hook(reached.append)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        loss_on_batch(model, 2).backward()
    return len(reached)


def test_a_failure_ends_backward_before_another_collective():
    assert on_ranks(buckets_after_a_failure) == [0, 0]
