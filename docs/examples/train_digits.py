"""Train a small convolutional network on scikit-learn's digits, in eager and as one XLA step.

python docs/examples/train_digits.py [plot.png]
"""

import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import dynamo_xla

EPOCHS, BATCH, TRAINING_ROWS = 8, 64, 1400


def train(wrap: Callable) -> tuple[list[float], float]:
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    labels = torch.tensor(digits.target)[order]
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(512, 10)),
    )
    batches = list(zip(*(x[:TRAINING_ROWS].split(BATCH) for x in (images, labels)), strict=True))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, EPOCHS * len(batches))

    @wrap
    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    losses = []
    for x, y in batches * EPOCHS:
        losses.append(step(x, y).item())
        scheduler.step()
    guesses = model.eval()(images[TRAINING_ROWS:]).argmax(1)
    return losses, (guesses == labels[TRAINING_ROWS:]).float().mean().item()


runs = {"eager": train(lambda step: step), "XLA": train(dynamo_xla.compile(full_graph=True))}
for name, (_, accuracy) in runs.items():
    print(f"{name}: {accuracy:.1%} of held-out digits right")
print(dynamo_xla.metrics.report())
assert runs["XLA"][1] >= 0.97

if len(sys.argv) > 1:
    from matplotlib.figure import Figure

    figure = Figure((7, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="training loss", yscale="log")
    axes.plot(runs["eager"][0], color="#bbb", linewidth=4, label="eager")
    axes.plot(runs["XLA"][0], color="#17695a", linewidth=1, label="XLA, one execution per step")
    axes.legend(frameon=False)
    figure.savefig(sys.argv[1], dpi=110)
