"""Proof that bytes come from a rank of this job, which must be had before they are unpickled.

Torch's store and gloo take any caller, so even on loopback another user could put a pickle in their way. The key
travels through neither: rank 0 hands it out over the heartbeats.
"""

import hmac

from lightning_lockstep.errors import LockstepError

SIGNATURE_BYTES = 16


def sign(key: bytes, message: bytes) -> bytes:
    return message + _signature(key, message)


def verified(key: bytes, signed: bytes) -> bytes:
    """The message that was given to `sign`."""
    message, signature = signed[:-SIGNATURE_BYTES], signed[-SIGNATURE_BYTES:]
    if not hmac.compare_digest(signature, _signature(key, message)):
        raise LockstepError(
            "A message between the ranks was not signed by any of them, so it was not read. It was damaged on its "
            "way, or another program is using this job's ports."
        )
    return message


def _signature(key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, "sha256")[:SIGNATURE_BYTES]
