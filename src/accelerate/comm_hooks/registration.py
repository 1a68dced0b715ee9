"""
Keeps stored pickles of models that `Accelerator.prepare` returned loadable. Such pickles refer to this module's
functions by their import path, so the module must not move.

The functions do nothing. So loading such a pickle gives a plain DDP model without a communication hook.
"""


def _ignore(*arguments: object) -> None:
    return


_mark_copy = _warn_if_trained = _refuse_unsynchronised_start = _ignore
