"""The least that a sweep can cost: one process that trains and evaluates, and tracks and saves nothing."""

import sys
from itertools import product

import torch
from torch.nn.functional import cross_entropy

from benchmarks.scripts import parts


def train(model: torch.nn.Module, data: list[parts.Split], batch: int, epochs: int) -> float:
    (images, labels), (val_images, val_labels) = data
    optimizer, schedule = parts.optimizer_and_schedule(model, epochs * -(-len(labels) // batch))
    for _ in range(epochs):
        model.train()
        for rows in torch.randperm(len(labels), device=labels.device).split(batch):
            cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        model.eval()
        with torch.no_grad():
            outputs = torch.cat([model(some) for some in val_images.split(batch)])
        accuracy = (outputs.argmax(1) == val_labels).float().mean().item()
    return accuracy


def main() -> None:
    settings = dict(word.split("=") for word in sys.argv[1:])
    device = settings["device"]
    data = [(images.to(device), labels.to(device)) for images, labels in parts.digits()]
    for batch, seed in product(*(map(int, settings[key].split(",")) for key in ("batch", "seed"))):
        model = parts.build(settings["model"], seed).to(device)
        print(f"accuracy {train(model, data, batch, int(settings['epochs']))}")


if __name__ == "__main__":
    main()
