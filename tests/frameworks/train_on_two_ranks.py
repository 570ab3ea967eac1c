"""Run by `torchrun`: each rank trains a patched model on half a batch, and must match one process on all of it."""

import copy

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import rutile
from tests.frameworks.test_patch_model import batch, small_model


def with_ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model)


def with_fsdp(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model.lm_head, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model, ids):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        out = model(ids, labels=ids)
        out.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return out


distributed.init_process_group("gloo")
start, ids = small_model("Llama").cpu().train(), batch()[0].cpu()
train(expected := copy.deepcopy(start), ids)
for wrap in (with_ddp, with_fsdp):
    model = wrap(rutile.patch_model(copy.deepcopy(start), quiet=True))
    assert train(model, ids.chunk(2)[distributed.get_rank()]).logits is None
    for found, wanted, before in zip(model.parameters(), expected.parameters(), start.parameters(), strict=True):
        found = found.full_tensor() if wrap is with_fsdp else found
        assert (found - wanted).norm() < 1e-3 * (before - wanted).norm()
    print(f"{wrap.__name__} agrees", flush=True)
distributed.destroy_process_group()
