"""Results that are views of an input which the function has changed."""

from torch.fx import Graph, Node

from dynamo_xla.compat import dynamo
from dynamo_xla.lowering import nodes


def take_from_inputs(graph: Graph) -> None:
    """AOTAutograd applies such a result's strides and offset to the input's own storage.

    It traces a view of the new value, which starts a storage of its own. So view the input.
    """
    if not (positions := dynamo.input_views(graph)):
        return
    inputs, output = dynamo.new_values(graph), graph.output_node()

    def on_the_input(node: Node) -> Node | None:
        if node in inputs:
            return inputs[node]
        if not nodes.is_view(node):
            return None
        source = nodes.source_of(node)
        base = on_the_input(source)
        return base and graph.node_copy(node, lambda each: base if each is source else each)

    results = list(output.args[0])  # type: ignore[arg-type]
    with graph.inserting_before(output):
        for position in positions:
            results[position] = on_the_input(results[position]) or results[position]  # type: ignore[arg-type]
    output.args = (tuple(results),)
