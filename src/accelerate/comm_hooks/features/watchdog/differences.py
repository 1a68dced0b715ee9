"""Finds, and puts into words, what differs between the fingerprints of the ranks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .messages import listed


class Fingerprint(NamedTuple):
    """
    What one rank holds at one step.

    Args:
        shard: Ranks hold the same weights only if this text is the same. It is empty under DDP.
        hashes: One for each parameter, or zero for a parameter that was left out.
        rates: The learning rates of the last step.
        dataset_sizes: The length of each prepared dataloader's dataset.
    """

    rank: int
    shard: str
    hashes: list[int]
    rates: list[float]
    dataset_sizes: list[int]


def _who_has_what(everyone: Sequence[Fingerprint], read: Callable[[Fingerprint], list]) -> str | None:
    """As in "rank 0: 0.1; ranks 1, 2: 0.3", or `None` if the ranks agree or their lists cannot be paired."""
    if len({len(read(each)) for each in everyone}) > 1:
        return None
    ranks: dict[str, list[int]] = {}
    for each in everyone:
        ranks.setdefault(", ".join(f"{value:.12g}" for value in read(each)), []).append(each.rank)
    text = "; ".join(f"{listed('rank', alike)}: {values}" for values, alike in list(ranks.items())[:4])
    return text if len(ranks) > 1 else None


def _differing_weights(everyone: Sequence[Fingerprint], names: Sequence[str]) -> str | None:
    first_of: dict[str, Fingerprint] = {}
    ranks, references, tensors = [], set(), set()
    for each in sorted(everyone):
        first = first_of.setdefault(each.shard, each)
        pairs = (
            enumerate(zip(first.hashes, each.hashes)) if len(each.hashes) == len(first.hashes) == len(names) else ()
        )
        if found := {index for index, (one, other) in pairs if one and other and one != other}:
            ranks.append(each.rank)
            references.add(first.rank)
            tensors |= found
    if not ranks:
        return None
    others = f" and {len(tensors) - 1} more of {len(names)} tensors" if len(tensors) > 1 else ""
    return (
        f"The weights of {listed('rank', ranks)} differ from those of {listed('rank', references)}, in "
        f"`{names[min(tensors)]}`{others}"
    )


def differences(everyone: Sequence[Fingerprint], names: Sequence[str], when: str) -> dict[str, str]:
    """Returns a warning for each kind of difference. `names` are the parameters', and `when` is as "after step 4"."""
    found = {}
    rates = _who_has_what(everyone, lambda each: each.rates)
    if weights := _differing_weights(everyone, names):
        found["training"] = (
            f"{weights}, {when}. The ranks now train different models. The usual causes are another learning rate, "
            "precision, optimizer or checkpoint on one machine, a parameter that was unfrozen after `prepare`, and an "
            "update from gradients that were not averaged."
        ) + (f" Here the learning rates are not the same ({rates})." if rates else "")
    # Under FSDP2 no two ranks may hold the same weights, and only the rates can tell.
    elif rates and everyone[0].shard:
        found["training"] = (
            f"The learning rates differ between ranks {when} ({rates}), so each rank updates its shard of the weights "
            "in another way. Give every machine the same arguments and the same checkpoint."
        )
    if sizes := _who_has_what(everyone, lambda each: each.dataset_sizes):
        found["data"] = (
            f"The datasets of the prepared dataloaders differ in their numbers of samples ({sizes}). If one rank "
            "runs out of batches first, the job hangs or crashes. Give every machine the same data: "
            "`prepare` divides it among the ranks."
        )
    return found
