"""From Dynamo's graphs to ours: options, AOTAutograd and graph breaks."""
