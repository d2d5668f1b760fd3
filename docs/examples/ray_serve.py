"""Two Ray Serve replicas of one compiled model, on loopback. Needs `ray[serve]`."""

import os

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps every Ray process on 127.0.0.1

import ray
import torch
from ray import serve

import dynamo_xla


def make_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)).eval()


@serve.deployment(num_replicas=2, ray_actor_options={"num_cpus": 0.5})
class Replica:
    def __init__(self) -> None:
        self.model = dynamo_xla.compile(make_model(), full_graph=True)
        self([0.0] * 4)  # compile before the replica takes requests

    def __call__(self, features: list[float]) -> tuple[list[float], int]:
        with torch.no_grad():
            return self.model(torch.tensor(features)).tolist(), os.getpid()


ray.init(address="local", num_cpus=2, include_dashboard=False)
try:
    serve.start(proxy_location="Disabled")
    handle = serve.run(Replica.bind(), route_prefix=None)
    requests = torch.randn(64, 4)
    answers = [each.result() for each in [handle.remote(row.tolist()) for row in requests]]
    torch.testing.assert_close(torch.tensor([y for y, _ in answers]), make_model()(requests))
    print(f"{len({pid for _, pid in answers})} replicas answered {len(answers)} requests")
finally:
    serve.shutdown()
    ray.shutdown()
