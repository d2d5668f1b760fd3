"""Exact padding: running a graph at larger sizes than its inputs have, with eager's results.

Along every padded dimension the true elements equal eager's. The rest is junk, NaN included.
`analysis.py` finds the sizes that may be padded, and `running.py` lowers the graph for a bucket.
"""

# These fill the table of treatments.
from dynamo_xla.lowering.padded import elementwise as elementwise
from dynamo_xla.lowering.padded import fused_attention as fused_attention
from dynamo_xla.lowering.padded import indexing as indexing
from dynamo_xla.lowering.padded import norms as norms
from dynamo_xla.lowering.padded import products as products
from dynamo_xla.lowering.padded import reductions as reductions
from dynamo_xla.lowering.padded import slices as slices
from dynamo_xla.lowering.padded import views as views
from dynamo_xla.lowering.padded import windows as windows
