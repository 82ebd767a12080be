"""The ways in which libraries wrap an optimizer, as for Lookahead. Each only passes the step on."""

from collections import OrderedDict

import torch


class Delegating(torch.optim.Optimizer):
    """A whole optimizer, which shares its groups with the inner one."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner

    def step(self, closure=None):
        loss = None if closure is None else closure()
        self.inner.step()
        return loss


class Forwarding(Delegating):
    """It reads the attributes that it lacks from the inner optimizer, but keeps those that are set on it."""

    def __getattr__(self, name):
        if "inner" not in vars(self):
            raise AttributeError(name)
        return getattr(self.inner, name)


class Bare(torch.optim.Optimizer):
    """It leaves out `Optimizer.__init__`, so torch accepts step hooks for it and never runs them."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state, self.defaults = (
            inner,
            inner.param_groups,
            inner.state,
            inner.defaults,
        )
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = OrderedDict(), OrderedDict()

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self):
        self.inner.zero_grad()


class Handmade:
    """Plain SGD that owes nothing to torch's class."""

    def __init__(self, parameters):
        self.param_groups, self.state, self.defaults = [{"params": list(parameters)}], {}, {}

    def step(self, closure):
        loss = closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.1 * parameter.grad
        return loss

    def zero_grad(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass
