"""Encryption protects an item's data, key, result and error when the queue has a secret."""

import os
from typing import Any, Self

import xxhash

from flownb.db.cipher import Cipher, Tampered
from flownb.queue import codec
from flownb.queue.errors import WrongSecret

MASK = "•••"
_HOW = "as `secret=`, FLOWNB_QUEUE_SECRET or FLOWNB_SECRET"
_PROOF = b"flownb queue"


class Encryption:
    """One queue's cipher. With no secret, values pass through unchanged."""

    def __init__(self, queue: str, secret: str | None, salt: bytes | None) -> None:
        self._queue = queue
        self.salt = salt
        self.cipher = Cipher(secret, salt) if secret and salt else None

    @classmethod
    def new(cls, queue: str, secret: str | None) -> Self:
        return cls(queue, secret, os.urandom(16) if secret else None)

    @classmethod
    def unlock(cls, queue: str, secret: str | None, salt: bytes | None, proof: bytes) -> Self:
        if salt and not secret:
            raise WrongSecret(f'queue "{queue}" is encrypted. Give its secret {_HOW}.')
        if secret and not salt:
            raise WrongSecret(
                f'queue "{queue}" is not encrypted, but a secret was given, {_HOW}. '
                "Open it with `secret=False`; `.rotate(secret)` then encrypts it."
            )
        encryption = cls(queue, secret, salt)
        try:
            if encryption.cipher:
                encryption.cipher.open(proof, _PROOF)
        except Tampered:
            raise WrongSecret(
                f'this is not the secret of queue "{queue}". If that was rotated, give the new '
                f"one {_HOW}."
            ) from None
        return encryption

    def proof(self) -> bytes | None:
        return self.cipher.seal(b"", _PROOF) if self.cipher else None

    def seal(self, item: int, field: bytes, encoded: bytes) -> bytes:
        """Encrypt a value, bound to its item and field so that swapping two is noticed too."""
        return self.cipher.seal(encoded, b"%d %b" % (item, field)) if self.cipher else encoded

    def unseal(self, item: int, field: bytes, stored: bytes) -> bytes:
        return self.cipher.open(stored, b"%d %b" % (item, field)) if self.cipher else stored

    def read(self, item: int, field: bytes, stored: bytes | None) -> Any:
        if stored is None:
            return None
        try:
            return codec.decode(self.unseal(item, field, stored) if self.cipher else stored)
        except (Tampered, ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
            raise Tampered(
                f'the {field.decode()} of item {item} in queue "{self._queue}" was changed or '
                "damaged after it was stored. Add the item again from its source."
            ) from None

    def shown(self, text: str | None) -> str | None:
        """Return what a message may say of an item's key or error."""
        return MASK if self.cipher else text

    def digest(self, key: bytes) -> bytes:
        return self.cipher.digest(key)[:16] if self.cipher else xxhash.xxh3_128_digest(key)
