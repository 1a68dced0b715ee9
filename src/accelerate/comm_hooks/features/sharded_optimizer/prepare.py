"""What `Accelerator` and `LocalSGD` call, to shard optimizers and to connect them with their models."""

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
    """Whether any prepared optimizer is sharded."""
    return any(map(_sharding_of, prepared_optimizers(accelerator)))


def shard_optimizer(accelerator: "Accelerator", optimizer: Optimizer) -> bool:
    """Shards `optimizer` in place if that was asked for. Returns whether it is sharded."""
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
                if assignment.scatters and not assignment.may_cut:
                    notices.warn("`shard_gradients` leaves gradients whole, as this optimizer is not elementwise.")
    connect(accelerator, [optimizer])
    return _sharding_of(optimizer) is not None


def connect(accelerator: "Accelerator", new: list[Optimizer] | None = None) -> None:
    """Tells models what the optimizers need of them: the `new` ones, or all. The two may be prepared in any order."""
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
    """Enters torch's `Join`. Meanwhile every rank holds the whole state of each sharded optimizer."""
    joinables = [item for item in joinables if _sharding_of(getattr(item, "optimizer", item)) is None]
    with ExitStack() as stack:
        for sharding in filter(None, map(_sharding_of, prepared_optimizers(accelerator) if enable else ())):
            stack.enter_context(sharding.joining())
        with join_class(joinables, enable=enable, throw_on_early_termination=False):
            yield
