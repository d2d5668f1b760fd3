"""Exact padding: running a graph at larger sizes than its inputs have, with eager's results.

Along every padded dimension the true elements equal eager's. The padding may hold anything, NaN
included. `analysis.py` finds the sizes that may be padded, and `interpreter.py` lowers the graph
for a bucket. Each op's own padding rule is below its rule, in `ops/`.
"""
