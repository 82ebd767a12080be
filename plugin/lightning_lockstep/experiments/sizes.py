"""Numbers of bytes, as people write them."""

import re

from lightning_lockstep.errors import ConfigurationError

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_bytes(size: object) -> int:
    """Bytes from 1000000, "64MB" or "1.5GiB"."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match or not float(match[1]):
        raise ConfigurationError(f"memory_budget={size} is not a size above zero. Give bytes, or 64MB or 1.5GiB, say.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * (1024 if binary else 1000) ** power)


def format_bytes(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"
