from dynamo_xla.runtime.placement import Placement
def chooser(options, graph, checks_names): return lambda g: Placement()
