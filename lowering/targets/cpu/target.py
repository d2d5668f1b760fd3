"""The CPU target, and its compiler options."""

from typing import Any

from dynamo_xla.compat import versions
from dynamo_xla.lowering.target import EXACT_EVERYWHERE, Target

YNNPACK_FUSIONS = "xla_cpu_experimental_ynn_fusion_type"
REORDERING = "xla_cpu_copy_insertion_use_region_analysis"
SKIPPED_PASSES = "xla_disable_hlo_passes"
UNFUSED_MATMULS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"

#: Earlier versions accept the option, but flush denormals all the same.
KEEPS_DENORMALS = versions.JAXLIB >= (0, 12, 2)

_EXACT: dict[str, Any] = {
    **EXACT_EVERYWHERE,
    **({"xla_cpu_ftz": False} if KEEPS_DENORMALS else {}),
    "xla_cpu_enable_fast_min_max": False,
    # Barriers then also stop fusion, which would compute a cache's update twice, and copy it.
    SKIPPED_PASSES: "cse_barrier_expander",
}
_TUNING: dict[str, Any] = {
    # Matmuls and reductions go to YNNPACK one by one. Its other kinds of fusion are slower.
    YNNPACK_FUSIONS: f"{UNFUSED_MATMULS},LIBRARY_FUSION_TYPE_REDUCE",
    # Scratch memory is allocated, and faulted in, on every call. This order needs far less.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # Finds an order in which weights can be updated without first being copied.
    REORDERING: True,
}


CPU = Target("cpu", _TUNING, _EXACT)
