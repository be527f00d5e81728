"""Authenticated encryption of stored values, under a key derived from the user's secret."""

import hmac
import os
from functools import lru_cache

from flownb.db.folder import StoreError

NONCE_BYTES = 12


class Tampered(StoreError):
    """A sealed value does not open: it was changed, moved, or sealed under another secret."""


class Cipher:
    """AES-256-GCM. `salt` is random, 16 bytes or more, and stored beside the data."""

    def __init__(self, secret: str, salt: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        keys = _derive(secret, salt)
        self._aes = AESGCM(keys[:32])
        self._digest_key = keys[32:]

    def seal(self, data: bytes, context: bytes) -> bytes:
        """`context` says where the value belongs, so that it cannot be moved elsewhere."""
        nonce = os.urandom(NONCE_BYTES)
        return nonce + self._aes.encrypt(nonce, data, context)

    def open(self, sealed: bytes, context: bytes) -> bytes:
        from cryptography.exceptions import InvalidTag

        try:
            return self._aes.decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], context)
        except (InvalidTag, ValueError):  # ValueError: too short to hold a nonce
            raise Tampered(
                "an encrypted value does not open: it was changed after it was stored, or it "
                "was stored under another secret."
            ) from None

    def digest(self, data: bytes) -> bytes:
        """Equal for equal data, for look-ups; nobody without the secret can test a guess."""
        return hmac.digest(self._digest_key, data, "sha256")


@lru_cache(maxsize=64)
def _derive(secret: str, salt: bytes) -> bytes:
    """Slow on purpose (128 MB of scrypt), because a secret may be a guessable phrase."""
    from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

    phrase = secret.encode(errors="surrogatepass")
    return Scrypt(salt=salt, length=64, n=2**17, r=8, p=1).derive(phrase)
