"""Carries hook state into checkpoints and back, and warns where it cannot."""
