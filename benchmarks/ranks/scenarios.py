"""Each scenario is what one of two ranks does. `record_all` runs many in one pair of processes."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import lab
from benchmarks.ranks.model import IGNORED, Model, all_reduced, batch, loss_of, split_by_hand

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
MAX_NORM = 0.25


def backward_passes(model, micro_batches=1, fault="", sync=lambda is_last: nullcontext()):
    """On this rank's rows, which are every second one, as a distributed sampler deals them."""
    ids, labels = batch()
    tokens = (labels != IGNORED).sum() / 2
    rows = torch.arange(0 if fault == "same_data" else dist.get_rank(), len(ids), 2)
    for index, part in enumerate(rows.chunk(micro_batches)):
        if fault == "zeroed_early":
            model.zero_grad()
        with sync(index == micro_batches - 1 and fault != "never_synced"):
            logits = model(ids[part])
            if fault == "mean_of_means":
                (loss_of(logits, labels[part]) / micro_batches).backward()
            else:
                loss = loss_of(logits, labels[part], "sum") / tokens
                (loss * micro_batches if fault == "undivided" else loss).backward()


def ddp(model, record, micro_batches=1, fault=""):
    wrapped = DistributedDataParallel(model)
    if fault == "sum_for_mean":
        wrapped.register_comm_hook(None, summing_hook)
    if fault == "stale_weight" and dist.get_rank() == 1:
        model.blocks[-1].attn.v.weight.data[::2] *= 0.9

    def sync(is_last):
        return nullcontext() if is_last else wrapped.no_sync()

    with record(wrapped):
        backward_passes(wrapped, micro_batches, fault, sync)
        if fault == "one_rank_scaled" and dist.get_rank() == 1:
            model.blocks[-1].mlp_norm.weight.grad *= 1.03


def summing_hook(state, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda f: f.value()[0])


def fsdp(model, record, micro_batches=1, clip=None, mixed=False):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = (
        MixedPrecisionPolicy(torch.bfloat16, torch.float32) if mixed else MixedPrecisionPolicy()
    )
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh(), mp_policy=policy)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    with record(model, max_norm=clip and MAX_NORM):
        backward_passes(model, micro_batches)
        if clip == "global":
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        if clip == "local":
            shards = [parameter.grad.to_local() for parameter in model.parameters()]
            norm = torch.nn.utils.get_total_norm(shards)
            for shard in shards:
                shard *= MAX_NORM / norm
        optimiser.step()
        optimiser.zero_grad()


def mesh():
    return dist.init_device_mesh("cpu", (2,))


def whole_batch(model):
    ids, labels = batch()
    loss_of(model(ids), labels).backward()


def tensor_parallel(model, record, sequence=False, fault=""):
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor import parallel as tp

    between = Shard(1) if sequence else Replicate()
    column, row = tp.ColwiseParallel, partial(tp.RowwiseParallel, output_layouts=between)
    plan = {f"blocks.*.{name}": column() for name in ("attn.q", "attn.k", "attn.v", "mlp.up")}
    plan |= {f"blocks.*.{name}": row() for name in ("attn.out", "mlp.down")}
    if sequence:
        gather = partial(
            tp.PrepareModuleInput, input_layouts=between, desired_input_layouts=Replicate()
        )
        plan |= {f"blocks.*.{name}": gather() for name in ("attn", "mlp")}
        plan |= {"embed": row(input_layouts=Replicate())}
        plan |= {"head": column(input_layouts=between, output_layouts=Replicate())}
        for index in range(len(model.blocks)):
            for norm in ("attn_norm", "mlp_norm"):
                is_plain = fault == "plain_norm" and (index, norm) == (
                    len(model.blocks) - 1,
                    "mlp_norm",
                )
                if is_plain:
                    plan[f"blocks.{index}.{norm}"] = tp.PrepareModuleOutput(
                        output_layouts=between, desired_output_layouts=between
                    )
                else:
                    plan[f"blocks.{index}.{norm}"] = tp.SequenceParallel(use_local_output=True)
    tp.parallelize_module(model, mesh(), plan)
    with record(model):
        whole_batch(model)


def by_hand(model, record, fault=""):
    with record(split_by_hand(model, fault)):
        whole_batch(model)


def reduced_by_hand(model, record, narrow=False, forgotten=None):
    """With the forward pass outside the block, if the reduction is `narrow`."""
    ids, labels = batch()
    rows, tokens = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2), (labels != IGNORED).sum()

    def loss():
        return loss_of(model(ids[rows]), labels[rows], "sum") / tokens

    early = loss() if narrow else None
    with record(model):
        (early or loss()).backward()
        for name, parameter in model.named_parameters():
            if not (forgotten and name.endswith(forgotten)):
                gradient = parameter.grad.bfloat16() if narrow else parameter.grad
                parameter.grad = all_reduced(gradient).to(parameter.dtype)


@dataclass(frozen=True)
class Scenario:
    """A fault's culprit starts with `place`, in which `{}` stands for the last block."""

    run: Callable
    place: str | None = None
    cause: str | None = None
    factor: float | None = None


RIGHT = {
    "ddp": Scenario(ddp),
    "ddp_accumulated": Scenario(partial(ddp, micro_batches=2)),
    "fsdp": Scenario(fsdp),
    "fsdp_accumulated_clipped": Scenario(partial(fsdp, micro_batches=2, clip="global")),
    "fsdp_mixed_precision": Scenario(partial(fsdp, mixed=True)),
    "tensor_parallel": Scenario(tensor_parallel),
    "sequence_parallel": Scenario(partial(tensor_parallel, sequence=True)),
    "tensor_parallel_by_hand": Scenario(by_hand),
    "reduced_in_bf16": Scenario(partial(reduced_by_hand, narrow=True)),
}
FAULTS = {
    "sum_for_mean": Scenario(
        partial(ddp, fault="sum_for_mean"), "head.weight", "constant_factor", 2
    ),
    "micro_batches_undivided": Scenario(
        partial(ddp, micro_batches=2, fault="undivided"), "head.weight", "constant_factor", 2
    ),
    "mean_of_means": Scenario(
        partial(ddp, micro_batches=2, fault="mean_of_means"), "loss", "loss_normalisation"
    ),
    "zeroed_early": Scenario(
        partial(ddp, micro_batches=2, fault="zeroed_early"), "head.weight", "accumulation"
    ),
    "never_synced": Scenario(partial(ddp, fault="never_synced"), "head.weight", "not_reduced"),
    "stale_weight": Scenario(partial(ddp, fault="stale_weight"), "{}.attn.v", "parameter"),
    "same_data": Scenario(partial(ddp, fault="same_data"), "inputs", "missing_data"),
    "one_rank_scaled": Scenario(
        partial(ddp, fault="one_rank_scaled"), "{}.mlp_norm.weight", "constant_factor", 1.03
    ),
    "one_gradient_unreduced": Scenario(
        partial(reduced_by_hand, forgotten="embed.weight"), "embed.weight", "not_reduced"
    ),
    "clipped_by_local_norm": Scenario(
        partial(fsdp, clip="local"), "head.weight", "constant_factor"
    ),
    "sequence_parallel_norm_unreduced": Scenario(
        partial(tensor_parallel, sequence=True, fault="plain_norm"), "{}.mlp_norm.", "not_reduced"
    ),
    "bias_on_every_rank": Scenario(
        partial(by_hand, fault="bias_on_every_rank"), "{}.mlp.down", "repeated_bias"
    ),
    "no_forward_reduce": Scenario(
        partial(by_hand, fault="no_forward_reduce"), "{}.mlp.down", "not_reduced"
    ),
    "no_backward_reduce": Scenario(
        partial(by_hand, fault="no_backward_reduce"), "{}.mlp.up", "not_reduced"
    ),
    "extra_backward_reduce": Scenario(
        partial(by_hand, fault="extra_backward_reduce"), "{}.mlp.down", "constant_factor", 2
    ),
    "same_shard": Scenario(partial(by_hand, fault="same_shard"), "{}.mlp.up", "parameter"),
}
SCENARIOS = RIGHT | FAULTS


def record_all(folder, runs, blocks):
    """Record each (scenario, dtype) in `folder / scenario-dtype`, on two loopback ranks."""
    torch.multiprocessing.spawn(_rank, (str(folder), runs, blocks), nprocs=2)


def _rank(rank, folder, runs, blocks):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    store, patience = f"file://{folder}/store", timedelta(seconds=300)
    dist.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    for name, dtype in runs:
        record = partial(lab.recording, folder=Path(folder, f"{name}-{dtype}"))
        SCENARIOS[name].run(Model(blocks).to(DTYPES[dtype]), record)
    dist.barrier()
    dist.destroy_process_group()
