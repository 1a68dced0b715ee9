"""
Local steps: each machine trains a replica of the model by itself, and the replicas average their weights in place of
their gradients (Stich, 2019, https://arxiv.org/abs/1805.09767). In a job on one machine, each rank is a replica.

The setting `sync_every=N` turns local steps on, and each weight is then averaged once in N steps. Start reading at
`replicas.py`, which lists the stages of a step.
"""

from typing import TYPE_CHECKING

from ...config.schema import Feature
from .options import COUNT, MOMENTUM, START, SYNC_EVERY, VELOCITIES, review


if TYPE_CHECKING:
    from ...handle import Handle


def _on_attach(handle: "Handle") -> None:
    """Turns local steps on for the model that `handle` manages, if the handle's settings include `sync_every`."""
    if SYNC_EVERY.name in handle.settings.fields:
        from .replicas import start_local_steps

        start_local_steps(handle)


FEATURE = Feature(
    fields=(SYNC_EVERY,),
    options=(
        (START, lambda hook: hook.supports_reduce_scatter),
        (MOMENTUM, lambda hook: hook.supports_reduce_scatter),
    ),
    state=(COUNT, VELOCITIES),
    review=review,
    on_attach=_on_attach,
)
