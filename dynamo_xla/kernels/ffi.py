"""XLA's foreign function interface: its C structures, and the handler around a kernel's body.

The structures follow `xla/ffi/api/c_api.h`, and a test holds them to jaxlib's copy of it.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any

import jax
from llvmlite import ir

from dynamo_xla.kernels.isa import InstructionSet
from dynamo_xla.kernels.language import Pointer, Value, local, loop, minimum, when, where
from dynamo_xla.kernels.language.control import TaskQueue, atomic_add, wait_until
from dynamo_xla.kernels.language.emitter import INT32, INT64, POINTER, VOID, emitter, emitting

VERSION = 0, 3
HANDLER = "handler"
METADATA_EXTENSION = 1


def _structure(name: str, **fields: Any) -> Any:
    start = {"struct_size": c_size_t, "extension_start": c_void_p}
    return type(name, (ctypes.Structure,), {"_fields_": [*(start | fields).items()]})


class Extension(ctypes.Structure):
    _fields_ = ("struct_size", c_size_t), ("type", c_int), ("next", c_void_p)


class MetadataExtension(ctypes.Structure):
    _fields_ = ("extension_base", Extension), ("metadata", c_void_p)


ApiVersion = _structure("ApiVersion", major_version=c_int, minor_version=c_int)


class Metadata(ctypes.Structure):
    _fields_ = ("struct_size", c_size_t), ("api_version", ApiVersion), ("traits", c_int)


Buffer = _structure("Buffer", dtype=c_int, data=c_void_p)
Args = _structure("Args", size=c_int64, types=c_void_p, args=c_void_p)
Rets = _structure("Rets", size=c_int64, types=c_void_p, rets=c_void_p)
CallFrame = _structure("CallFrame", api=c_void_p, ctx=c_void_p, stage=c_int, args=Args, rets=Rets)
ErrorDestroy = _structure("ErrorDestroy", error=c_void_p)
Schedule = _structure("Schedule", ctx=c_void_p, task=c_void_p, data=c_void_p)
NumThreads = _structure("NumThreads", ctx=c_void_p, num_threads=c_void_p)
_FUNCTIONS = (
    *("Error_Create", "Error_GetMessage", "Error_Destroy", "Handler_Register", "Stream_Get"),
    *("Type_Register", "ExecutionContext_Get", "State_Set", "State_Get", "DeviceMemory_Allocate"),
    *("DeviceMemory_Free", "ThreadPool_Schedule", "ThreadPool_NumThreads"),
)
Api = _structure(
    "Api", api_version=ApiVersion, internal_api=c_void_p, **dict.fromkeys(_FUNCTIONS, c_void_p)
)

# A job is what the threads of one call share, as int64 words. Counters have a cache line each.
# It is on the heap, and the last holder frees it: a helper may start after the call has ended.
_CLAIMED, _FINISHED, _INSIDE, _HOLDERS, _FRAME, _HEAP, _THREADS = 0, 8, 16, 17, 18, 19, 20
#: The caller's `fenv_t`. The pool's threads may flush denormals where the caller does not.
_FENV, _FENV_WORDS = 21, 4
_JOB_WORDS = _FENV + _FENV_WORDS
#: Added to `_INSIDE` when the caller has run out of tasks. No helper may then read the frame.
_CLOSED = 1 << 32


def _at(address: Any) -> Pointer:
    return Pointer(address, "int8")


def _address(base: Pointer, offset: Any) -> Pointer:
    """The pointer that is stored `offset` bytes past `base`."""
    return _at(emitter().load((base.view("int8") + offset).llvm, typ=POINTER))


def _put_address(base: Pointer, offset: Any, address: Any) -> None:
    emitter().store(address, (base.view("int8") + offset).llvm)


def _is_set(pointer: Pointer) -> Value:
    return Value(emitter().icmp_unsigned("!=", pointer.llvm, POINTER(None)))


class Frame:
    """One call's buffers."""

    def __init__(self, address: Pointer) -> None:
        self.address = address

    def _data(self, table: int, index: int) -> Pointer:
        return _address(_address(_address(self.address, table), 8 * index), Buffer.data.offset)

    def operand(self, index: int) -> Pointer:
        return self._data(CallFrame.args.offset + Args.args.offset, index)

    def result(self, index: int) -> Pointer:
        return self._data(CallFrame.rets.offset + Rets.rets.offset, index)

    def call_api(self, function: str, arguments: Any, **fields: Any) -> Pointer:
        record = local(ctypes.sizeof(arguments), "int8")
        record.view("int64")[0] = ctypes.sizeof(arguments)
        for name, value in {"extension_start": POINTER(None), **fields}.items():
            _put_address(record, getattr(arguments, name).offset, value)
        slot = _address(self.address, CallFrame.api.offset) + getattr(Api, function).offset
        kind = ir.FunctionType(VOID if arguments is ErrorDestroy else POINTER, [POINTER])
        return _at(emitter().call(emitter().load(slot.llvm, typ=kind.as_pointer()), [record.llvm]))

    def ask_pool(self, function: str, arguments: Any, **fields: Any) -> Value:
        """Call a function of XLA's thread pool, and return whether it failed."""
        context = _address(self.address, CallFrame.ctx.offset).llvm
        error = self.call_api(function, arguments, ctx=context, **fields)
        with when(_is_set(error)):
            self.call_api("Error_Destroy", ErrorDestroy, error=error.llvm)
        return _is_set(error)


def handler_module(
    body: Callable[[Frame], None], max_threads: Callable[[Frame], Value], isa: InstructionSet
) -> ir.Module:
    """A module whose `HANDLER` runs `body` on the calling thread and on those of XLA's pool."""
    module = ir.Module()

    def function(name: str, result: ir.Type) -> ir.Function:
        return ir.Function(module, ir.FunctionType(result, [POINTER]), name)

    work, helper = function("work", VOID), function("helper", VOID)
    work.linkage = helper.linkage = "internal"
    # LLVM would turn each short copy into a call of memcpy. `add` takes no attribute in quotes.
    work.attributes.update(["noinline", '"no-builtins"'])
    with emitting(work, isa) as emit:
        job = Pointer(work.args[0], "int64")
        emit.queue = TaskQueue(job + _CLAIMED, job + _FINISHED, job[_THREADS])
        body(Frame(_address(job, 8 * _FRAME)))
        emit.ret_void()
    with emitting(helper, isa) as emit:
        job = Pointer(helper.args[0], "int64")
        with when(atomic_add(job + _INSIDE, 1) < _CLOSED):
            own = local(_FENV_WORDS, "int64")
            emit.external("fegetenv", INT32, own.llvm)
            emit.external("fesetenv", INT32, (job + _FENV).llvm)
            emit.call(work, [job.llvm])
            emit.external("fesetenv", INT32, own.llvm)
        atomic_add(job + _INSIDE, -1)
        _release(job)
        emit.ret_void()
    with emitting(handler := function(HANDLER, POINTER), isa) as emit:
        frame = Frame(_at(handler.args[0]))
        _answer_metadata(frame)
        job = _start_job(frame, max_threads(frame), helper)
        emit.call(work, [job.llvm])
        atomic_add(job + _INSIDE, _CLOSED)
        wait_until(job + _INSIDE, lambda inside: inside == _CLOSED)
        _release(job)
        emit.ret(POINTER(None))
    return module


def _answer_metadata(frame: Frame) -> None:
    """At registration XLA calls the handler once, only to ask for the interface's version."""
    extension = _address(frame.address, CallFrame.extension_start.offset)
    with when(_is_set(extension)):
        kind = (extension + Extension.type.offset).view("int32")[0]
        with when(kind == METADATA_EXTENSION):
            metadata = _address(extension, MetadataExtension.metadata.offset)
            version = metadata + Metadata.api_version.offset
            (version + ApiVersion.major_version.offset).view("int32")[0] = VERSION[0]
            (version + ApiVersion.minor_version.offset).view("int32")[0] = VERSION[1]
            emitter().store(INT32(0), (metadata + Metadata.traits.offset).llvm)
            emitter().ret(POINTER(None))


def _start_job(frame: Frame, max_threads: Value, helper: ir.Function) -> Pointer:
    emit, threads = emitter(), local(1, "int64")
    heap = _at(emit.external("malloc", POINTER, INT64(8 * _JOB_WORDS)))
    # Without memory, or without a pool, the caller works alone.
    on_stack = local(_JOB_WORDS, "int64")
    job = Pointer(emit.select(_is_set(heap).llvm, heap.llvm, on_stack.llvm), "int64")
    threads[0] = 1
    frame.ask_pool("ThreadPool_NumThreads", NumThreads, num_threads=threads.llvm)
    holders = where(_is_set(heap) & (threads[0] > 1), minimum(threads[0], max_threads), 1)
    job[_CLAIMED], job[_FINISHED], job[_INSIDE], job[_HOLDERS] = 0, 0, 0, holders
    job[_THREADS] = holders
    _put_address(job, 8 * _FRAME, frame.address.llvm)
    _put_address(job, 8 * _HEAP, heap.llvm)
    with when(holders > 1):
        emit.external("fegetenv", INT32, (job + _FENV).llvm)
    for _ in loop(holders - 1):
        with when(frame.ask_pool("ThreadPool_Schedule", Schedule, task=helper, data=job.llvm)):
            atomic_add(job + _HOLDERS, -1)
    return job


def _release(job: Pointer) -> None:
    with when(atomic_add(job + _HOLDERS, -1) == 1):
        emitter().external("free", VOID, _address(job, 8 * _HEAP).llvm)


def register(name: str, handler: int) -> None:
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(c_void_p(handler)), platform="cpu")
