"""Asks for the report, and finds it in what was printed."""

import torch.distributed as dist

from accelerate.comm_hooks.features.report.printer import print_last_report


REPORT = {"comm_report": True}
PAUSE = 0.1


def reports_in(said):
    return ["Communication report" + text for text in "\n".join(said).split("Communication report")[1:]]


def last_report(accelerator):
    """As `end_training` prints it, which would also end the shared ranks' group."""
    dist.barrier()
    print_last_report(accelerator._comm.notices)
