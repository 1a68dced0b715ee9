"""
Compares the ranks' *fingerprints* (hashes of their weights, with their learning rates and dataset lengths), and
returns the text of a warning for each kind of difference.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .messages import format_numbers


class Fingerprint(NamedTuple):
    """
    A small summary of one rank's weights, learning rates and datasets at one step, which is compared with those of
    other ranks to detect that they have diverged.

    Args:
        rank: The global rank that took the fingerprint.
        shard: Identifies the FSDP2 shard that the rank holds. Only ranks with the same `shard` are expected to hold
            the same weights. It is empty under DDP.
        hashes: A hash for each parameter. Zero stands for a parameter that was not hashed.
        rates: The learning rates of the last optimizer step.
        dataset_sizes: The length of the dataset of each dataloader that `Accelerator.prepare` has divided among the
            ranks. Only a model's first fingerprint has these lengths.
        loads: How often the rank has called `Accelerator.load_state`.
    """

    rank: int
    shard: str
    hashes: list[int]
    rates: list[float]
    dataset_sizes: list[int]
    loads: int


def _describe_disagreement(everyone: Sequence[Fingerprint], read: Callable[[Fingerprint], list]) -> str | None:
    """
    Returns which ranks have which values, as in "rank 0: 0.1; ranks 1, 2: 0.3", for at most four different values.

    `everyone` holds a summary from each rank, and `read` picks the values to compare from it, such as the learning
    rates. The result is `None` if all ranks agree, or if their lists differ in length and so cannot be compared.
    """
    if len({len(read(each)) for each in everyone}) > 1:
        return None
    ranks: dict[str, list[int]] = {}
    for each in everyone:
        ranks.setdefault(", ".join(f"{value:.12g}" for value in read(each)), []).append(each.rank)
    text = "; ".join(f"{format_numbers('rank', alike)}: {values}" for values, alike in list(ranks.items())[:4])
    return text if len(ranks) > 1 else None


def _differing_weights(everyone: Sequence[Fingerprint], names: Sequence[str]) -> str | None:
    """
    Returns a sentence that names the ranks whose weights differ and the first such parameter, or `None` if none do.

    `everyone` holds each rank's hashes of its parameters, in the order of `names`. Each rank is compared with the
    lowest rank or, under FSDP2, with the lowest rank that holds the same shard of the weights. A rank with another
    number of parameters is skipped, and so is a parameter that either of the two ranks did not hash.
    """
    first_by_shard: dict[str, Fingerprint] = {}
    ranks, references, tensors = [], set(), set()
    for each in sorted(everyone):
        first = first_by_shard.setdefault(each.shard, each)
        if not len(each.hashes) == len(first.hashes) == len(names):
            continue
        pairs = enumerate(zip(first.hashes, each.hashes))
        if found := {index for index, (one, other) in pairs if one and other and one != other}:
            ranks.append(each.rank)
            references.add(first.rank)
            tensors |= found
    if not ranks:
        return None
    others = f" and {len(tensors) - 1} more of {len(names)} tensors" if len(tensors) > 1 else ""
    return (
        f"The weights of {format_numbers('rank', ranks)} differ from those of {format_numbers('rank', references)}, "
        f"in `{names[min(tensors)]}`{others}"
    )


def differences(everyone: Sequence[Fingerprint], names: Sequence[str], when: str, is_sharded: bool) -> dict[str, str]:
    """
    Compares the ranks' weight hashes, learning rates and dataset lengths, and returns `{kind: warning text}`.

    The result is empty if nothing is wrong. The key "training" is present if the weights differ, or if ranks that each
    update a shard of the weights have different learning rates or checkpoints. The key "data" is present if the
    datasets differ in length.

    Args:
        everyone: One `Fingerprint`, which holds those values, from each rank.
        names: The names of the parameters, in the order of the hashes.
        when: The words for when the fingerprints were taken, such as "after step 4".
        is_sharded: Whether each rank updates only a shard of the weights, as under FSDP2 or a sharded optimizer.
    """
    found = {}
    rates = _describe_disagreement(everyone, lambda each: each.rates)
    if weights := _differing_weights(everyone, names):
        found["training"] = (
            f"{weights}, {when}. The ranks now train different models. The usual causes are another learning rate, "
            "precision, optimizer or checkpoint on one machine, a parameter that was unfrozen after `prepare`, and an "
            "update from gradients that were not averaged."
        ) + (f" Here the learning rates are not the same ({rates})." if rates else "")
    # A model that is put together from the ranks' shards is the same everywhere, even if one shard is wrong.
    elif is_sharded and (loads := _describe_disagreement(everyone, lambda each: [each.loads])):
        found["training"] = (
            f"The ranks differ in their numbers of calls of `load_state` {when} ({loads}), so the weights mix shards "
            "from different points of training. Stop the run, and load the same checkpoint on every rank."
        )
    elif is_sharded and rates:
        found["training"] = (
            f"The learning rates differ between ranks {when} ({rates}), so each rank updates its shard of the weights "
            "in another way. Give every machine the same arguments and the same checkpoint."
        )
    if sizes := _describe_disagreement(everyone, lambda each: each.dataset_sizes):
        found["data"] = (
            f"The datasets of the prepared dataloaders differ in their numbers of samples ({sizes}). If one rank "
            "runs out of batches first, the job hangs or crashes. Give every machine the same data: "
            "`prepare` divides it among the ranks."
        )
    return found
