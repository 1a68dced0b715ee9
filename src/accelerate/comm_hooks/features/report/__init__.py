"""
The communication report tells users how much of a training step is spent waiting for gradients, and what to try.

`--ddp_comm_report` prints the report. Start reading at `printer.py`, which drives these stages:

1. `recorder.py` measures each optimizer step on each rank. `script_waits.py` adds the time in the collectives that the
   script calls itself.
2. `printer.py` brings the waiting times of all ranks to the rank that prints.
3. `diagnosis.py` tells a slow network link from a slow rank, and writes the text.
4. `advice.py` and `network.py` supply the advice on settings and on the network interface.

Separately, `callback.py` has `CommStatsCallback`, which adds communication statistics to the logs of transformers'
Trainer.
"""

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
