"""Moves bytes and schedules work. It knows nothing of codecs or of how a model is trained."""
