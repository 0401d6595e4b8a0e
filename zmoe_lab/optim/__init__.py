"""CPUAdam, learning-rate schedules and the loss scale."""

from zmoe_lab.optim.cpu_adam import CPUAdam
from zmoe_lab.optim.kernels import squared_norm
from zmoe_lab.optim.loss_scale import LossScaler
from zmoe_lab.optim.schedules import SCHEDULERS, build_scheduler

__all__ = ["SCHEDULERS", "CPUAdam", "LossScaler", "build_scheduler", "squared_norm"]
