"""The functions that stored pickles of prepared models name. Loading one gives plain DDP, as it does on stock."""


def _ignore(*arguments: object) -> None:
    return


_mark_copy = _warn_if_trained = _refuse_unsynchronised_start = _ignore
