"""
Keeps stored pickles of prepared models loadable. Such pickles name the functions below, so this module must not move.

The functions do nothing. So loading such a pickle gives a plain DDP model, as it does with stock accelerate.
"""


def _ignore(*arguments: object) -> None:
    return


_mark_copy = _warn_if_trained = _refuse_unsynchronised_start = _ignore
