"""The lower bound on a trial's cost: a new process that takes two steps in plain PyTorch."""

import time
from itertools import pairwise
from multiprocessing.connection import Connection

from benchmarks.processes import fresh_processes

PHASES = ("starting its process", "starting the device", "its two steps", "ending its process")


def seconds_by_phase(device: str) -> dict[str, float]:
    context = fresh_processes()
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_train, args=(device, sender))
    started = time.perf_counter()
    process.start()
    sender.close()  # Otherwise recv would wait forever if the child crashed.
    marks = receiver.recv()
    process.join()
    spans = pairwise([started, *marks, time.perf_counter()])
    return {phase: end - start for phase, (start, end) in zip(PHASES, spans, strict=True)}


def _train(device: str, answer: Connection) -> None:
    import torch

    from runner.models import small

    marks = [time.perf_counter()]
    inputs = torch.randn(32, 3, 32, 32).to(device)
    getattr(torch, device).synchronize()
    marks.append(time.perf_counter())

    model = small.mlp(inputs[0].numel(), 10).to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    targets = torch.randint(10, (len(inputs),)).to(device)
    for _ in range(2):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    getattr(torch, device).synchronize()
    answer.send([*marks, time.perf_counter()])
