"""
Makes real gloo ranks take the path of CUDA, NCCL and Triton with CPU tensors, and watches every operation on it.

The product names the host by the string "cpu" and a device by a `torch.device`, which tells the two apart here.
Collectives are real. Triton's launches are computed by numba, since its interpreter is too slow.
"""

import math
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from accelerate.comm_hooks.codecs.cast import CastCodec
from accelerate.comm_hooks.collectives.scaler import Scaler
from accelerate.comm_hooks.ddp import arguments, observer, pipeline
from accelerate.comm_hooks.features.fsdp2 import comms
from accelerate.comm_hooks.features.quantization import fused
from accelerate.comm_hooks.features.quantization.kernels import numba_cpu, triton_gpu, triton_scaling
from accelerate.comm_hooks.features.quantization.wire_format import Format
from accelerate.comm_hooks.features.sharded_optimizer.guard import tensors_in
from accelerate.comm_hooks.runtime import clock, state_server, stats, transport
from accelerate.comm_hooks.runtime.executor import Works
from accelerate.comm_hooks.runtime.torch_internals import without_subclasses

from ..runtime.checks import is_private_gloo
from .streams import Device, Event, Stream, bytes_of


NO_LAUNCH = {
    "promote_types",
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "lift_fresh",
    "_unsafe_view",
    "_local_scalar_dense",
}
NEEDS_VALUES = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"}
# CUDA's kernels for lists take at least this many tensors a launch. `split_with_sizes_copy` takes all.
TENSORS_A_LAUNCH = 64


def caller():
    """The innermost of our modules that is running, unless it only runs the user's optimizer or operation."""
    frame, found = sys._getframe(), None
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == "bare_step":
            return None
        if found is None and module.startswith("accelerate.comm_hooks."):
            found = module.rpartition(".")[2]
        frame = frame.f_back
    return None if found in ("guard", "guarded_gradient", "guarded_state") else found


def with_bytes(tensors):
    return [(tensor, bytes_of(tensor)) for tensor in tensors if tensor.numel() and not tensor.is_sparse]


class Pending:
    """As NCCL's handle: it stashes its tensors or calls `recordStream`, and waiting orders the current stream."""

    def __init__(self, device, work, started):
        self.device, self.work, self.tensors = device, work, started
        for tensor in started * device.records_streams:
            device.block_of(tensor, device.default).is_recorded = True
        self.end = Event(device).record(device.nccl)

    def wait(self):
        self.work.wait()
        self.work = Works()
        self.device.current.wait_event(self.end)
        self.tensors = None


class Watch(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            # It comes back as operations on the local tensors.
            return NotImplemented
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and operator.namespace != "profiler":
            with without_subclasses():
                self.gpu.note(operator, args, kwargs or {}, result)
        return result


class SimulatedGPU(Device):
    """
    Attributes:
        launches: Our code's device operations, by name.
        waits: Each time that our code has made the host wait.
        pageable: Each copy that it has made from pageable memory.
    """

    def __init__(self, records_streams=False):
        super().__init__()
        self.records_streams = records_streams
        self.launches, self.pageable, self._results = Counter(), [], []

    def wait_on_host(self, clock, what):
        super().wait_on_host(clock, what)
        self.waits[-1:] = [f"{what} in {module}"] if (module := caller()) else []

    def note(self, operator, args, kwargs, result):
        name, schema = operator.overloadpacket.__name__, operator._schema.arguments
        given = {**dict(zip((argument.name for argument in schema), args)), **kwargs}
        if operator.namespace == "c10d":
            return self._note_collective(name, list(tensors_in(args[0])), list(tensors_in(*args[1:])))
        written = [argument.name for argument in schema if argument.alias_info and argument.alias_info.is_write]
        writes = list(tensors_in(*(given.get(key) for key in written)))
        reads = list(tensors_in(*(value for key, value in given.items() if key not in written)))
        new = [tensor for tensor in tensors_in(result) if not tensor.is_sparse]
        places = {self.is_on_host(tensor) for tensor in reads + writes}
        reads = [] if name.endswith("_like") or name.startswith("new_") else reads
        if places == {True} or getattr(self.local, "makes_host_tensor", False):
            self.run(name, self.host, with_bytes(reads), with_bytes(writes))
            return [self.mark_as_host(tensor) for tensor in new]
        if any(self.is_on_host(tensor) and tensor.dim() for tensor in reads) and caller():
            self.pageable.append(f"{name} in {caller()}")
        for tensor in new:
            self.allocate(tensor, self.current)
        if name not in NO_LAUNCH:
            longest = max((len(value) for value in args if isinstance(value, list)), default=1)
            # A list that is multiplied by a tensor of another type takes CUDA's slow path.
            is_slow = operator is torch.ops.aten._foreach_mul_.Tensor and args[1].dtype != args[0][0].dtype
            count = longest if is_slow else math.ceil(longest / TENSORS_A_LAUNCH)
            self._launch(name, count if name != "split_with_sizes_copy" else 1)
            self.run(name, self.current, with_bytes(reads), with_bytes(writes + new))
        if name in NEEDS_VALUES:
            self._read_on_host(reads[0], name)

    def _launch(self, name, count=1):
        if caller():
            self.launches[name] += max(count, 1)

    def _read_on_host(self, tensor, how):
        self.run(how, self.host if self.is_on_host(tensor) else self.current, with_bytes([tensor]), [])
        if not self.is_on_host(tensor):
            self.wait_on_host(self.current.clock, how)

    def _note_collective(self, name, first, others):
        self._launch(name)
        self.nccl.wait_event(Event(self).record(self.current))
        reads, writes = (first, []) if name == "send" else (others, first)
        self.run(name, self.nccl, with_bytes(reads), with_bytes(writes))
        if (started := getattr(self.local, "started", None)) is not None:
            started += first + others
        else:
            # DDP's own, and those of set-up, are waited for at once.
            self.current.wait_event(Event(self).record(self.nccl))

    def _reduce_scatter(self, reduce_scatter, output, input, **kwargs):
        """gloo's goes through a copy of its own, which NCCL's does not."""
        self._note_collective("reduce_scatter", [output], [input])
        with _disable_current_modes():
            return reduce_scatter(output, input, **kwargs)

    def _reduce_scatter_into(self, reduce_scatter_into, group, received, sent):
        self._note_collective("reduce_scatter", [received], [sent])
        with _disable_current_modes():
            reduce_scatter_into(group, received, sent).wait()
        return Works()

    def _start(self, method, *args, **kwargs):
        outer, self.local.started = getattr(self.local, "started", None), []
        try:
            return Pending(self, method(*args, **kwargs), self.local.started)
        finally:
            self.local.started = outer

    def _make(self, factory, *args, **kwargs):
        device = kwargs.get("device")
        self.local.makes_host_tensor = isinstance(device, str) or (
            device is None and factory.__name__ in TAKES_HOST_DATA
        )
        try:
            tensor = factory(*args, **kwargs)
            if factory.__name__ == "tensor" and not self.local.makes_host_tensor and caller():
                self.pageable.append(f"torch.tensor in {caller()}")
            return self.mark_as_host(tensor) if self.local.makes_host_tensor else tensor
        finally:
            self.local.makes_host_tensor = False

    def _to(self, to, tensor, *args, **kwargs):
        target = args[0] if args and not getattr(self.local, "is_in_kernel", False) else None
        to_host, on_host = isinstance(target, str), self.is_on_host(tensor)
        to_device = isinstance(target, torch.device) or (isinstance(target, Tensor) and not self.is_on_host(target))
        if not (to_device if on_host else to_host) or type(tensor) is not Tensor:
            return to(tensor, *args, **kwargs)
        with _disable_current_modes():
            copy = to(tensor, *args, **{**kwargs, "copy": True})
        self.mark_as_host(copy) if to_host else self.allocate(copy, self.current)
        self._launch("copy between host and device")
        self.breaks_capture("a copy between host and device")
        self.run("to", self.current, with_bytes([tensor] * to_host), with_bytes([copy]))
        if to_host and not kwargs.get("non_blocking"):
            self.wait_on_host(self.current.clock, "to")
        elif not to_host and caller() not in (None, "transfer"):
            self.pageable.append(f"to in {caller()}")
        return copy

    def _tolist(self, tolist, tensor):
        self._read_on_host(tensor, "tolist")
        return tolist(tensor)

    def _triton(self, decodes, table, flat, table_on_device, payloads, number):
        self._launch("triton", 1 if decodes else len(table.encodings))
        spans = [bytes_of(tile.of(flat)) for _, tiles in table.tables for tile in tiles.tiles]
        values, others = [(flat, span) for span in spans], with_bytes([payloads])
        reads, writes = (others, values) if decodes else (values, others)
        self.run("triton", self.current, reads + with_bytes([table_on_device]), writes)
        with _disable_current_modes(), self._as_on_a_cpu():
            for how, tiles in table.tables:
                kernels, format = (numba_cpu, [how]) if isinstance(how, Format) else (CastCodec(how), [])
                if decodes:
                    kernels.decode(*format, payloads, tiles, flat, number)
                else:
                    kernels.encode(*format, flat, tiles, payloads, number)

    def _triton_scaling(self, name, table, flat, table_on_device, peaks, message=None, *divisor):
        """Computed by the core's `Scaler`, which may write to `flat` where the kernel only reads."""
        self._launch("triton")
        scaler, packed = Scaler(table.segments), [] if message is None else [message]
        with _disable_current_modes(), self._as_on_a_cpu():
            values = [(flat, bytes_of(view)) for view in scaler._views(flat)]
            if name == "find_peaks":
                peaks.copy_(scaler.find_peaks(flat))
                reads, writes = values, with_bytes([peaks])
            else:
                getattr(scaler, name)(flat, peaks, message, *divisor)
                reads, writes = values, with_bytes(packed) or values
                reads, writes = (writes, reads) if name == "unscale" else (reads, writes)
        self.run("triton", self.current, reads + with_bytes([table_on_device, peaks]), writes)

    @contextmanager
    def _as_on_a_cpu(self):
        self.local.is_in_kernel = True
        yield
        self.local.is_in_kernel = False

    @contextmanager
    def _on(self, stream):
        before, self.local.stream = self.current, stream
        try:
            yield
        finally:
            self.local.stream = before

    def _release(self, release, buckets):
        self._results.append(Event(self).record(self.current))
        release(buckets)

    def _submit(self, submit, buckets, buffer, jobs, ready, finish):
        """DDP waits for the futures in a callback that it queues next. Those of a device order streams."""
        if finish is not None:
            torch.autograd.Variable._execution_engine.queue_callback(self.wait_for_results)
        return submit(buckets, buffer, jobs, ready, finish)

    def wait_for_results(self):
        while self._results:
            self.current.wait_event(self._results.pop())

    def _receive(self, receive, *args):
        with _disable_current_modes():
            return tree_map_only(Tensor, self.mark_as_host, receive(*args))

    def _copy_part(self, copy_part, *args):
        with Watch(self):
            return copy_part(*args)

    @contextmanager
    def running(self):
        module = SimpleNamespace(
            Stream=lambda device, priority=0: Stream("a peer's" if priority else "the hook's"),
            Event=partial(Event, self),
            is_current_stream_capturing=lambda: self.broken is not None,
            current_stream=lambda device: self.current,
            stream=self._on,
            set_device=lambda device: None,
            # Adam asks before it checks for a capture, which is no concern here.
            is_available=lambda: False,
        )
        future, channel, buckets = torch.futures.Future, transport.Channel, pipeline.BucketPipeline
        replaced = [
            (torch, "get_device_module", lambda device: module),
            (future, "__init__", lambda self, devices=None: torch._C.Future.__init__(self, [])),
            (Tensor, "is_cpu", property(self.is_on_host)),
            (fused, "triton_for", lambda device: True),
            (triton_gpu.Table, "encode", as_function(partial(self._triton, False))),
            (triton_gpu.Table, "decode", as_function(partial(self._triton, True))),
            *(
                (triton_scaling.ScalingTable, name, as_function(partial(self._triton_scaling, name)))
                for name in ("find_peaks", "scale", "unscale")
            ),
            *(
                (owner, "has_streams", lambda device: True)
                for owner in (clock, state_server, transport, pipeline, stats)
            ),
            *((owner, "is_gloo", is_private_gloo) for owner in (transport, arguments, comms, observer)),
            # FSDP2 asks the module of its mesh's device.
            (torch.cpu, "Stream", lambda priority=0: Stream("FSDP2's")),
            (torch.cpu, "Event", lambda: Event(self)),
            (torch.cpu, "current_stream", lambda device=None: self.current),
            (torch.cpu, "stream", self._on),
        ]
        wrapped = [
            (Tensor, "to", self._to),
            (Tensor, "tolist", self._tolist),
            (transport, "reduce_scatter_into", self._reduce_scatter_into),
            (buckets, "_release", self._release),
            (buckets, "submit", self._submit),
            (state_server, "receive_data", self._receive),
            (state_server.StateServer, "_copy_part", self._copy_part),
            *((torch, name, self._make) for name in (*TAKES_HOST_DATA, "empty", "zeros", "ones", "randn")),
            *((dist, name, self._reduce_scatter) for name in REDUCE_SCATTERS if hasattr(dist, name)),
            *((channel, name, self._start) for name in ("all_to_all", "reduce_scatter", "all_gather")),
            *((transport.Transport, name, self._start) for name in ("all_reduce", "broadcast")),
        ]
        for owner, name, wrapper in wrapped:
            replaced.append((owner, name, as_function(partial(wrapper, getattr(owner, name)))))
        with ExitStack() as stack:
            for replacement in replaced:
                stack.enter_context(patch.object(*replacement))
            stack.enter_context(Watch(self))
            yield self


REDUCE_SCATTERS = ("reduce_scatter_tensor", "reduce_scatter_single")
TAKES_HOST_DATA = ("tensor", "from_numpy")


def as_function(call):
    """Unlike a `partial`, a function binds as a method."""
    return lambda *args, **kwargs: call(*args, **kwargs)
