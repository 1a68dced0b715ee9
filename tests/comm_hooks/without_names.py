"""Stands in for a later torch, by taking private names out of this one."""

from contextlib import contextmanager

import pytest
import torch


@contextmanager
def without(owner, name):
    value = vars(owner)[name]
    delattr(owner, name)
    try:
        yield
    finally:
        setattr(owner, name, value)


def refusal_of(call):
    """The message with which `call` refuses this torch. It must name the version and the way out."""
    with pytest.raises((RuntimeError, ValueError)) as caught:
        call()
    message = str(caught.value)
    assert f"torch {torch.__version__} lacks" in message and "Install `torch==" in message
    return message
