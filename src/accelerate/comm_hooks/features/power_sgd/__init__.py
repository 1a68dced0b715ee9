"""PowerSGD (Vogels et al., 2019) on the engine, in place of torch's two hooks, and with the same options."""

from dataclasses import replace

from ...config.engine_options import EXCLUDE, WITHIN_NODE
from ...config.schema import Feature, Hook
from ...config.torch_hooks import BATCHED_POWER_SGD, POWER_SGD
from .state_keys import STATE


def _on_the_engine(hook: Hook, averager: str) -> Hook:
    return replace(
        hook,
        implementation=f"features.power_sgd.{averager}",
        options=(*hook.options, EXCLUDE, WITHIN_NODE),
        state=STATE,
        gloo_bucket_cap_mb=12,
    )


FEATURE = Feature(
    hooks=(
        _on_the_engine(POWER_SGD, "averager:PowerSGDAverager"),
        _on_the_engine(BATCHED_POWER_SGD, "batched:BatchedPowerSGDAverager"),
    )
)
