"""From LLVM IR to an object file, and from that to a function in this process."""

import functools

import llvmlite.binding as llvm
from llvmlite import ir

from dynamo_xla.kernels.isa import InstructionSet


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(isa: InstructionSet) -> llvm.TargetMachine:
    _initialize()
    features = ",".join(f"+{feature}" for feature in isa.features)
    target = llvm.Target.from_triple(f"{isa.machine}-unknown-linux-gnu")
    return target.create_target_machine(isa.baseline, features, opt=2, jit=True)


def object_file(module: ir.Module, isa: InstructionSet) -> bytes:
    machine = _machine(isa)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module), llvm.create_context())
    parsed.verify()
    # A kernel is vectorised and unrolled as it is written.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(parsed, builder)
    return machine.emit_object(parsed)


def address_of(symbol: str, code: bytes, isa: InstructionSet) -> int:
    """Load an object file for the rest of the process's life."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(isa))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(symbol)
    engine.detach()  # XLA cannot unregister a handler
    return address
