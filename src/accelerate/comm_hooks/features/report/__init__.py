"""Tells how much of a step waits for gradients: `--ddp_comm_report`, and `CommStatsCallback`."""

from typing import TYPE_CHECKING

from ....utils.value_parsers import boolean
from ...config.schema import Feature, Field


if TYPE_CHECKING:
    from ...handle import Handle


COMM_REPORT = Field("comm_report", boolean, False, "Prints how much of a step waits for gradients", needs_model=True)


def _on_attach(handle: "Handle") -> None:
    if COMM_REPORT.name in handle.settings.fields:
        from .printer import report_on

        report_on(handle)


FEATURE = Feature(fields=(COMM_REPORT,), on_attach=_on_attach)
