"""An ordinary DeepSpeed training script. `main` is handed the two names that it would import."""

import json
import sys

import torch
import torch.distributed as dist
from torch import nn


def main(deepspeed, MoE, stage, offload, k=0):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(32, 16)
            self.mlp = nn.Sequential(nn.Linear(16, 48), nn.GELU(), nn.Linear(48, 16))
            if k:
                options = {"drop_tokens": k > 1, "use_rts": False, "top2_2nd_expert_sampling": False}
                self.mlp = MoE(16, self.mlp, num_experts=4, ep_size=2, k=k, **options)
            self.norm = nn.LayerNorm(16)
            self.head = nn.Linear(16, 32)

        def forward(self, tokens):
            x = self.embed(tokens)
            change, l_aux, _ = self.mlp(x) if k else (self.mlp(x), 0, None)
            logits = self.head(self.norm(x + change))
            return (
                nn.functional.cross_entropy(logits.flatten(0, 1), (tokens.flatten() * 7 + 3) % 32)
                + 0.01 * l_aux
            )

    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
        "optimizer": {"type": "Adam", "params": {"lr": 0.01, "weight_decay": 0.1, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 5}},
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 1000,
            "stage3_param_persistence_threshold": 20,
            "offload_optimizer": {"device": "cpu" if offload else "none"},
        },
    }
    torch.manual_seed(0)
    model = Net()
    engine, _, _, _ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    data = torch.Generator().manual_seed(dist.get_rank())
    losses = []
    for _ in range(40):
        loss = engine(torch.randint(32, (4, 8), generator=data).to(engine.device))
        losses.append(loss.item())
        engine.backward(loss)
        engine.step()
    return losses


if __name__ == "__main__":
    import zmoe_lab

    zmoe_lab.init_distributed()
    curve = main(zmoe_lab, zmoe_lab.MoE, stage=3, offload=True, k=2)
    if dist.get_rank() == 0:
        with open(sys.argv[1], "w") as file:
            json.dump(curve, file)
