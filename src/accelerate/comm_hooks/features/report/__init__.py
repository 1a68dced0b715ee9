"""Tells how much of a step waits for gradients: `--ddp_comm_report`, and `CommStatsCallback`."""

from ....utils.value_parsers import boolean
from ...config.schema import Feature, Field


COMM_REPORT = Field("comm_report", boolean, False, "Prints how much of a step waits for gradients", needs_model=True)

FEATURE = Feature(fields=(COMM_REPORT,), on_attach="features.report.printer:report_on")
