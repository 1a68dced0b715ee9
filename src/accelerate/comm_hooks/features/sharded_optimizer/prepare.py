"""Holds the functions that `Accelerator` and `LocalSGD` call to shard optimizers and connect them to their models."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from torch.optim import Optimizer

from ...config.settings import Settings
from ...handle import announce_route
from ...preparation.idle import parallelism_of, settings_of
from ...preparation.registry import process_registry
from ...runtime.optimizers import parameters_of
from ...session import prepared_optimizers
from .entry import shard_if_asked
from .gradients import gradients_of
from .optimizer import OptimizerSharding


if TYPE_CHECKING:
    from ....accelerator import Accelerator


def _sharding_of(optimizer: object) -> OptimizerSharding | None:
    found = process_registry().spread_states.get(optimizer) if isinstance(optimizer, Optimizer) else None
    return found if isinstance(found, OptimizerSharding) else None


def is_sharded(accelerator: "Accelerator") -> bool:
    """Returns whether any optimizer that `accelerator` has prepared is sharded."""
    return any(map(_sharding_of, prepared_optimizers(accelerator)))


def shard_optimizer(accelerator: "Accelerator", optimizer: Optimizer) -> bool:
    """
    Shards the state of `optimizer` across the ranks, in place, if the user has turned on `shard_optimizer` or
    `shard_gradients` and there are several processes, or if `optimizer` is a `ZeroRedundancyOptimizer`.

    `Accelerator` calls it on every rank when it prepares an optimizer. Returns whether the optimizer is sharded, which
    it can only be under DDP.
    """
    if parallelism_of(accelerator) != "DDP":
        return False
    if _sharding_of(optimizer) is None:
        settings = settings_of(accelerator) if accelerator.num_processes > 1 else Settings()
        group, notices = getattr(accelerator.ddp_handler, "process_group", None), accelerator._comm.notices
        if sharding := shard_if_asked(optimizer, settings, accelerator.device, group):
            process_registry().spread_states[optimizer] = sharding
            if accelerator.num_processes > 1:
                route, assignment = announce_route(settings, sharding.topology, notices), sharding.assignment
                how = "".join(
                    f", and its updates are gathered as {each}" for each in settings.compressing_options.values()
                )
                notices.say(f"The optimizer's state is sharded over {assignment.group.size()} processes{how}. {route}")
                if assignment.scatters and not assignment.is_elementwise:
                    notices.warn("`shard_gradients` leaves gradients whole, as this optimizer is not elementwise.")
    connect(accelerator, [optimizer])
    return _sharding_of(optimizer) is not None


def connect(accelerator: "Accelerator", new: list[Optimizer] | None = None) -> None:
    """
    Tells the prepared DDP models which gradients the optimizers need: a shard on each rank, or the whole gradient.

    Parameters of a sharded optimizer that were waiting for their model are sharded first. A model and its optimizer
    may be prepared in either order, so this runs after each of them, on every rank. An unsharded optimizer always asks
    for whole gradients.

    Args:
        new: The optimizers that are being prepared now. Other sharded optimizers are then skipped. By default, none is
            skipped.
    """
    optimizers = prepared_optimizers(accelerator)
    for sharding in filter(None, map(_sharding_of, optimizers if new is None else new)):
        for handle in sharding.connect():
            accelerator._comm.track(accelerator, handle)
    for optimizer in (*optimizers, *(new or ())):
        if _sharding_of(optimizer) is None:
            for gradients, own in gradients_of(parameters_of(optimizer)).items():
                for parameter in own:
                    gradients.request(parameter, None)


def refuse_local_sgd(accelerator: "Accelerator") -> None:
    if is_sharded(accelerator):
        raise ValueError("LocalSGD needs every rank to step the whole model. Do not shard the optimizer.")


@contextmanager
def join(accelerator: "Accelerator", joinables: Iterable[object], enable: bool, join_class: type) -> Iterator[None]:
    """
    Returns a context manager that enters torch's `Join` for `accelerator.join_uneven_inputs`. If `enable` is true,
    every sharded optimizer holds its whole state on all ranks until the block ends.

    Sharded optimizers are removed from `joinables`, because inside the block they run no collectives. `join_class` is
    torch's `Join` class.
    """
    joinables = [item for item in joinables if _sharding_of(getattr(item, "optimizer", item)) is None]
    with ExitStack() as stack:
        for sharding in filter(None, map(_sharding_of, prepared_optimizers(accelerator) if enable else ())):
            stack.enter_context(sharding.joining())
        with join_class(joinables, enable=enable, throw_on_early_termination=False):
            yield
