"""Declares `stall_timeout`: the seconds that a rank may wait for other ranks before the watchdog ends the job."""

from ....utils.value_parsers import number
from ...config.schema import Field


STALL_TIMEOUT = Field(
    "stall_timeout",
    number(1),
    None,
    "Seconds that a rank may wait for another before the job ends with an error. By default the process group's own "
    "timeout",
)
