"""Small runs that have something to write."""

import torch

import zmoe_lab as zl


def start(model, stage=2):
    config = {"optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": stage}}
    return zl.initialize(model=model, config=config)[0]


def step(engine, width=4):
    engine.backward(engine(torch.ones(2, width, device=engine.device)).sum())
    engine.step()


def traced_step(model):
    engine = start(model)
    with zl.trace(engine):
        step(engine)
