"""Calling a kernel as XLA would, but with guard pages around each buffer and a pool of any size."""

import contextlib
import ctypes
import functools
import mmap
import threading
from unittest import mock

import jax.numpy as jnp
import numpy as np

from dynamo_xla.compat import pjrt
from dynamo_xla.kernels import codegen, ffi, isa, launch

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_POOL_CALL = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_GUARD = 16 * mmap.PAGESIZE
#: NEON's shape of four lanes and 32 registers, for a processor that cannot run NEON itself.
FOUR_LANES = isa.InstructionSet("four lanes", "x86_64", "x86-64-v3", isa.AVX2.features, 4, 32)
SETS = [*isa.available(), *[FOUR_LANES] * (isa.AVX2 in isa.available())]


def guarded(shape, dtype, at_end):
    """An array of 0xFF bytes, which is NaN, with one end against memory that may not be touched."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * _GUARD), np.uint8)
    for start in (0, _GUARD + room):
        assert _libc.mprotect(whole.ctypes.data + start, _GUARD, 0) == 0
    own = whole[_GUARD + (room - size) * at_end :][:size]
    own[:] = 0xFF
    return own.view(dtype).reshape(shape)


@functools.cache
def handler_of(variant):
    code = codegen.object_file(variant.module(), variant.isa)
    return _POOL_CALL(codegen.address_of(ffi.HANDLER, code, variant.isa))


def _table(arrays):
    buffers = [ffi.Buffer(data=array.ctypes.data) for array in arrays]
    return buffers, (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))


def _call(variant, operands, results, threads, late):
    helpers = []

    def count_threads(arguments):
        place = ffi.NumThreads.from_address(arguments).num_threads
        ctypes.c_int64.from_address(place).value = threads

    def schedule(arguments):
        given = ffi.Schedule.from_address(arguments)
        task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(given.task)
        helpers.append(threading.Thread(target=task, args=(given.data,)))
        if not late:
            helpers[-1].start()

    calls = {"ThreadPool_NumThreads": count_threads, "ThreadPool_Schedule": schedule}
    calls = {name: _POOL_CALL(call) for name, call in calls.items()}
    api = ffi.Api(**{name: ctypes.cast(call, ctypes.c_void_p) for name, call in calls.items()})
    inputs, outputs = _table(operands), _table(results)
    frame = ffi.CallFrame(api=ctypes.addressof(api))
    frame.args.args, frame.rets.rets = ctypes.addressof(inputs[1]), ctypes.addressof(outputs[1])
    assert handler_of(variant)(ctypes.addressof(frame)) is None
    ctypes.memset(ctypes.addressof(frame), 0, ctypes.sizeof(frame))  # the call is over
    for helper in helpers:
        if late:
            helper.start()
        helper.join()
    assert len(helpers) == threads - 1


def _checked_call(generator, launched, variant, operands, results):
    """Run alone, on several threads, and with helpers that come too late. All must agree."""
    runs = []
    for threads, at_end, late in ((1, 0, 0), (int(generator.integers(2, 9)), 1, 0), (3, 1, 1)):
        inputs = [guarded(x.shape, x.dtype, at_end) for x in operands]
        outputs = [guarded(x.shape, x.dtype, at_end) for x in results]
        olds = [(out, x.overwrites) for out, x in zip(outputs, results, strict=True)]
        for copy, source in [*zip(inputs, operands, strict=True), *olds]:
            if source is not None:
                copy[...] = np.asarray(source)
        inputs[0][0] = threads  # however little work there is
        before = [x.tobytes() for x in inputs]
        _call(variant, inputs, outputs, threads, late)
        assert [x.tobytes() for x in inputs] == before, "an operand was written to"
        runs.append(outputs)
    # Of a matmul's results, the last is scratch.
    compared = -1 if "matmul" in variant.name and len(results) > 1 else None
    for other in runs[1:]:
        assert [x.tobytes() for x in other[:compared]] == [x.tobytes() for x in runs[0][:compared]]
    launched.append(variant.name)
    return [jnp.asarray(x.copy()) for x in runs[0]]


@contextlib.contextmanager
def guarded_launches(instruction_set, generator):
    """Kernels that are launched in this block run at once, and are checked. One must be."""
    launched = []
    with (
        pjrt.own_jax_settings(),
        mock.patch.object(isa, "current", lambda: instruction_set),
        mock.patch.object(
            launch, "custom_call", functools.partial(_checked_call, generator, launched)
        ),
    ):
        yield
    assert launched
