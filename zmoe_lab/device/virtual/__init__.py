"""Virtual CUDA: `lab` under CUDA's name, so that a script written for GPUs runs as it is.

`lab`'s kernels take CUDA's place in torch's dispatcher, so tensors really are on `cuda:0`. `register` makes
every change to torch, from these parts:

- `runtime`, `streams` and `generator` answer what `torch.cuda` would ask NVIDIA's libraries.
- `kernels` has the operators that torch calls differently on CUDA, and `nccl` the backend.
- `compiled` refuses what needs a real GPU, and `deepspeed` replaces that library's compiled optimizers.
- `tools` keeps a script's own profilers working, and `imports` waits for the libraries that need adapting.
- `accelerator` is what the engine and the tracer see.
"""
