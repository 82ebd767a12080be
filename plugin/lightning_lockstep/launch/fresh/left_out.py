"""What a rank gets in place of an object that stays with rank 0, such as a global progress bar."""

from typing import Any, NoReturn

from lightning_lockstep.errors import ConfigurationError


class LeftOut:
    """It can be passed around and tested for truth, and any other use raises."""

    def __init__(self, name: str, reason: str) -> None:
        vars(self).update(_name=name, _reason=reason)

    def __repr__(self) -> str:
        return f"<{self._name}, which only rank 0 has>"

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle and copy probe for such names, and expect AttributeError
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigurationError(
            f"This rank uses {self._name}, which only rank 0 has, since it cannot be pickled: {self._reason}. "
            "Use it under `if trainer.is_global_zero:`, or create it in `setup()`, which every rank does for itself."
        )

    __call__ = __setattr__ = __enter__ = __exit__ = __iter__ = __next__ = _refuse
    __len__ = __contains__ = __getitem__ = __setitem__ = __delitem__ = _refuse
