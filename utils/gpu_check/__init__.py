"""The checks that `make gpu-check` bundles. Only the modules that run as a step's process import the fork."""
