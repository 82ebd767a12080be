"""The errors and warnings that Lockstep raises."""


class LockstepError(RuntimeError):
    """The base of every error that this library raises."""


class ConfigurationError(LockstepError, ValueError):
    """An option, a model or a data loader cannot be used as given."""


class RankFailedError(LockstepError):
    """Another rank raised or died. The message gives that rank and its cause."""


class PartedWaysError(LockstepError):
    """The ranks are in a deadlock: they wait in different collective calls, so none of them can go on."""


class NonFiniteGradientError(LockstepError):
    """A gradient holds NaN or infinity."""


class ReplicaMismatchError(LockstepError):
    """The ranks' models, weights or data splits differ where they must be equal."""


class LockstepWarning(UserWarning):
    """The run goes on, but in a way that the user should know about."""
