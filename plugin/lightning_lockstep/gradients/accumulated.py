"""The gradients that the ranks have accumulated so far in a window, as a checkpoint holds them."""

import torch
import torch.distributed as dist

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.gradients.arrivals import Arrivals


@torch.no_grad()
def mean_gradients(agreement: Agreement, arrivals: Arrivals, indices: list[int], name: str) -> dict[str, torch.Tensor]:
    """All ranks call this, and get by name the ranks' mean of the gradients at these `indices`, on the CPU.

    Dense gradients are summed one at a time, so that no rank ever holds those of every other.
    """
    parameters = dict(zip(arrivals.names, arrivals.parameters, strict=True))
    own = {arrivals.names[i]: gradient for i in indices if (gradient := arrivals.parameters[i].grad) is not None}
    dense = [key for key, gradient in own.items() if not gradient.is_sparse]
    sparse = {key: gradient for key, gradient in own.items() if gradient.is_sparse}
    everyone = agreement.gather_objects(name, (dense, sparse))
    means = {}
    for key in dict.fromkeys(key for keys, _ in everyone for key in keys):
        total = torch.zeros(parameters[key].shape, dtype=parameters[key].dtype, device=agreement.world.device)
        if key in own and key not in sparse:
            total.copy_(own[key]).div_(agreement.size)
        with agreement.calling("weights", name, is_input=False) as group:
            dist.all_reduce(total, group=group)
        means[key] = total.cpu()
    agreement.check()  # On NCCL a sum that was aborted ends without an error, and lacks some ranks' terms.
    for _, theirs in everyone:
        for key, gradient in theirs.items():
            part = gradient / agreement.size
            means[key] = means[key] + part if key in means else part
    return means
