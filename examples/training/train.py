"""A training loop whose learning rate comes from a plugin. It needs `pip install torch`.

hotplug serve train.py            # then edit plugins/learning_rate.py while it runs
hotplug profile --using torch     # in a second terminal
"""

import itertools
import sys
import time

import torch

import hotplug

PADDING = 0


@hotplug.hookpoint(firstresult=True)
def learning_rate(step: int) -> float:
    return 0.01


def batch() -> tuple[torch.Tensor, torch.Tensor]:
    tokens = torch.randint(0, 100, (64, 16))
    return tokens, (tokens * 7 + 3) % 100


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> float:
    tokens, wanted = batch()
    with hotplug.span("forward"):
        real = tokens != PADDING
        scores = model(tokens)
        loss = torch.nn.functional.cross_entropy(scores[real], wanted[real])
    with hotplug.span("backward"):
        optimizer.zero_grad()
        loss.backward()
    with hotplug.span("update"):
        optimizer.step()
    return loss.item()


def main(steps: int | None) -> None:
    torch.set_num_threads(1)  # the model is too small to gain from more
    layers = torch.nn.Embedding(100, 64), torch.nn.Tanh(), torch.nn.Linear(64, 100)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters())
    reported = 0.0
    for step in itertools.islice(itertools.count(), steps):
        rate = optimizer.param_groups[0]["lr"] = learning_rate(step)
        loss = train_step(model, optimizer)
        if time.monotonic() > reported + 0.5:
            reported = time.monotonic()
            print(f"step {step}: loss {loss:.3f}, learning rate {rate:g}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else None)
