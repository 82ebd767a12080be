"""The kernels behind SyncBatchNorm, which torch has only for GPUs. Each takes and gives the dtypes of CUDA's."""

import torch

aten = torch.ops.aten


def _wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _others(x):
    return [0, *range(2, x.dim())]


def _spread(x, *by_channel):
    return [values.view(1, -1, *[1] * (x.dim() - 2)) for values in by_channel]


def stats(x, eps):
    variance, mean = torch.var_mean(_wide(x), _others(x), correction=0)
    return mean, (variance + eps).rsqrt()


def gather_stats_with_counts(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    total, shares = counts.sum(), (counts / counts.sum()).unsqueeze(1)
    mean = (means * shares).sum(0)
    variance = ((invstds.pow(-2) - eps + (means - mean).square()) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def elemt(x, weight, bias, mean, invstd, eps):
    mean, gain = _spread(x, mean, invstd if weight is None else invstd * weight)
    result = (x - mean) * gain
    return (result if bias is None else result + _spread(x, bias)[0]).to(x.dtype)


def backward_reduce(dy, x, mean, invstd, weight, input_g, weight_g, bias_g):
    sum_dy, sum_dy_xmu = _wide(dy).sum(_others(x)), (dy * (x - _spread(x, mean)[0])).sum(_others(x))
    return (
        sum_dy if input_g else None,
        sum_dy_xmu if input_g else None,
        (sum_dy_xmu * invstd).to(weight.dtype) if weight_g else None,
        sum_dy.to(weight.dtype, copy=True) if bias_g else None,
    )


def backward_elemt(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    assert counts.dtype is torch.int32 and (weight is None or weight.dtype == mean.dtype)
    gain, total = invstd if weight is None else invstd * weight, counts.sum()
    mean, gain, shift, slope = _spread(x, mean, gain, sum_dy / total, sum_dy_xmu * invstd.square() / total)
    return ((dy - shift - (x - mean) * slope) * gain).to(x.dtype)


KERNELS = {
    aten.batch_norm_stats.default: stats,
    aten.batch_norm_gather_stats_with_counts.default: gather_stats_with_counts,
    aten.batch_norm_elemt.default: elemt,
    aten.batch_norm_backward_reduce.default: backward_reduce,
    aten.batch_norm_backward_elemt.default: backward_elemt,
}
