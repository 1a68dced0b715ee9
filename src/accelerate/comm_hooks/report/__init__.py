"""Tells how much of a step waits for gradients: `--ddp_comm_report`, and `CommStatsCallback`."""
