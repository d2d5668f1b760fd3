"""The text of an analysis, in torch_xla's form."""

from dynamo_xla.graph.segment import Segment
from dynamo_xla.user_code import calling_frames

_MAX_FRAMES = 8


def analysis(title: str, facts: dict[str, object]) -> str:
    lines = [f"  {name}: {fact}" for name, fact in facts.items() if fact]
    frames = [f"    {frame}" for frame in calling_frames()[-_MAX_FRAMES:]]
    return "\n".join([title, *lines, "  Called from:", *frames])


def facts_of(segment: Segment) -> dict[str, object]:
    return {
        "Cause": segment.cause,
        "Because": segment.ended_by,
        "Graph": f"{segment.name}, hash {segment.fingerprint[:16]}",
        "Inputs": str(segment.input_count),
        "Outputs": str(segment.output_count),
    }
