"""Averages the ranks' weights by sending how each has changed since they were last the same."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, repeat
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...averaging.error_sample import ErrorSampler
from ...averaging.exclusion import Exclusion
from ...averaging.routes import RoutedCollective, Routes
from ...averaging.starvation import StarvationWatch
from ...codecs.transfer import to_device
from ...collectives.segment import Segment
from ...config.engine_options import unrounded
from ...config.settings import Settings
from ...handle import Handle
from ...runtime.batched import in_chunks, write_change
from ...runtime.digests import differ, digests
from ...runtime.executor import Job, run_overlapped
from ...runtime.optimizers import listen_to_steps
from ...runtime.torch_internals import has_gradient_hook, version_of
from ...runtime.transport import Transport
from .momentum import OuterMomentum


_CPU_CHUNK_BYTES = 2**20
# A larger tensor is sent in runs of rows, which bounds the memory in flight.
_CPU_PIECE, _DEVICE_PIECE = 2**19, 2**23


class _Piece(NamedTuple):
    weights: Tensor
    anchor: Tensor
    velocity: Tensor | None
    key: int
    exact: bool


def _stamp(parameter: Tensor) -> tuple[int, int]:
    """Changes with the parameter, unless that is edited in place through `data`."""
    return version_of(parameter), parameter.data_ptr()


def _real(tensor: Tensor) -> Tensor:
    return torch.atleast_1d(torch.view_as_real(tensor) if tensor.is_complex() else tensor)


class WeightAverage:
    """
    Keeps an *anchor* of each trained parameter: a copy from before training changed it. The new weights are the anchor
    plus the ranks' mean change, so a codec's error is as small as the change.

    An edit by the script, such as a load, is no such change, and moves the anchor. Nothing is assumed of those edits:
    ranks compare their anchors, and average a tensor exact where they differ. All ranks must construct it together.

    Args:
        names: The parameters, frozen ones too, each with its names.
    """

    def __init__(self, handle: Handle, settings: Settings, names: Mapping[Tensor, list[str]]) -> None:
        assert settings.built_in is not None
        meter, device, exclusion = handle.meter, handle.device, Exclusion(settings.option("exclude"))
        self.transport = transport = Transport(handle.group, handle.topology, meter.count_bytes, device)
        self._parameters = list(names)
        self._excluded = [exclusion.covers(own) for own in names.values()]
        self._routes = routes = Routes({key: own[0] for key, own in enumerate(names.values())}, handle.notices)
        codec = settings.built_in.load().seeded(settings.option("random_seed"))
        codec.load_kernels(device)
        self._collective = RoutedCollective(
            transport, codec, meter.timing, unrounded(settings.option("within_node")), routes
        )
        self._collective.connect()
        starvation = StarvationWatch(routes, transport, device) if routes.can_starve else None
        self._sampler = ErrorSampler(meter, device, settings.has_hook, starvation)
        self._anchors: dict[int, Tensor] = {}
        self._stamps: dict[int, tuple[int, int]] = {}
        self.is_watching = True
        listen_to_steps(self)

    def before_training(self) -> None:
        """Anchors each trained parameter that has no anchor, or has been edited since `after_training`."""
        for key, parameter in enumerate(self._parameters if self.is_watching else ()):
            if (parameter.requires_grad or key in self._stamps) and self._stamps.get(key) != _stamp(parameter):
                self._anchors.pop(key, None)
                self._anchors[key] = parameter.detach().clone(memory_format=torch.contiguous_format)
                self._stamps[key] = _stamp(parameter)

    def after_training(self) -> None:
        """Takes all changes since `before_training` for training's."""
        self._stamps = {key: _stamp(self._parameters[key]) for key in self._stamps}

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        self.before_training()

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        self.after_training()

    def forget(self) -> None:
        self._anchors, self._stamps = {}, {}

    @torch.no_grad()
    def average(self, momentum: OuterMomentum | None = None) -> None:
        """Leaves all ranks with the same bits in every trained parameter. All must call it."""
        self.before_training()
        anchors, device, count = self._anchors, self.transport.device, len(self._parameters)
        self.forget()
        masks = [self._routes.loses_zeros and has_gradient_hook(parameter) for parameter in self._parameters]
        own = (
            digests(list(map(anchors.get, range(count))), device),
            to_device(torch.tensor(masks, device="cpu"), device),
        )
        differs, masks_differ = differ(torch.stack(own), self.transport).tolist()
        self._routes.set_masked({key for key in range(count) if masks[key] or masks_differ[key]})
        self._sampler.begin()
        with torch.autocast(device.type, enabled=False):
            run_overlapped(self._sampler.first_jobs())
            pieces = self._pieces(anchors, differs, momentum)
            chunks = in_chunks(pieces, lambda piece: piece.weights, _CPU_CHUNK_BYTES)
            run_overlapped(self._average_chunk(chunk, momentum) for chunk in chunks)
            self._sampler.finish()

    def _pieces(
        self, anchors: dict[int, Tensor], differs: list[bool], momentum: OuterMomentum | None
    ) -> Iterator[_Piece]:
        for key, parameter in enumerate(self._parameters):
            if (key in anchors or differs[key]) and parameter.numel():
                # Through `data`, as a graph that is still to be run backward may hold the parameter.
                weights = _real(parameter.data)
                anchor = weights.new_zeros(()).expand_as(weights) if differs[key] else _real(anchors.pop(key))
                runs = -(-weights.numel() // (_CPU_PIECE if weights.is_cpu else _DEVICE_PIECE))
                velocities: Iterable[Tensor | None] = repeat(None)
                if momentum and not differs[key]:
                    velocities = momentum.velocity_of(parameter, weights).chunk(runs)
                for tensors in zip(weights.chunk(runs), anchor.chunk(runs), velocities):
                    yield _Piece(*tensors, key, differs[key] or self._excluded[key])

    def _average_chunk(self, pieces: list[_Piece], momentum: OuterMomentum | None) -> Job:
        sizes, first = [piece.weights.numel() for piece in pieces], pieces[0].weights
        flat = first.new_empty(sum(sizes), dtype=torch.promote_types(first.dtype, torch.float32))
        changes = [
            write_change(part.view(piece.weights.shape), piece.weights, piece.anchor)
            for part, piece in zip(flat.split(sizes), pieces)
        ]
        places = zip(accumulate(sizes, initial=0), pieces)
        segments = tuple(Segment(offset, tuple(each.weights.shape), each.key, each.exact) for offset, each in places)
        yield from self._sampler.checking(self._collective.all_reduce(flat, segments), self.transport, flat, segments)
        for change, piece in zip(changes, pieces):
            if momentum and piece.velocity is not None:
                momentum.extend(change, piece.velocity)
            torch.add(change, piece.anchor, out=piece.weights)
