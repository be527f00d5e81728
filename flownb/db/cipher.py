"""`Cipher` encrypts and authenticates stored values, under a key derived from the user's secret."""

import os
from functools import lru_cache
from typing import Any

from flownb.db.folder import StoreError

NONCE_BYTES, TAG_BYTES = 12, 16
# The most that `AESGCM` takes. A stream gives the same bytes.
MAX_ONE_SHOT_BYTES = 2**31 - 1 - TAG_BYTES


class Tampered(StoreError):
    """A sealed value does not open: it was changed, moved, or sealed under another secret."""


class Cipher:
    """An AES-256-GCM cipher. `salt` is random, 16 bytes or more, and stored beside the data."""

    def __init__(self, secret: str, salt: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        keys = _derive(secret, salt)
        self._aes = AESGCM(keys[:32])
        self._key, self._digest_key = keys[:32], keys[32:]

    def seal(self, data: bytes, context: bytes) -> bytes:
        """Encrypt a value. `context` says where it belongs, so that it cannot be moved."""
        nonce = os.urandom(NONCE_BYTES)
        if len(data) <= MAX_ONE_SHOT_BYTES:
            return nonce + self._aes.encrypt(nonce, data, context)
        stream = self._stream(nonce).encryptor()
        stream.authenticate_additional_data(context)
        return b"".join([nonce, stream.update(data), stream.finalize(), stream.tag])

    def open(self, sealed: bytes, context: bytes) -> bytes:
        from cryptography.exceptions import InvalidTag

        nonce = sealed[:NONCE_BYTES]
        try:
            if len(sealed) <= MAX_ONE_SHOT_BYTES:
                return self._aes.decrypt(nonce, sealed[NONCE_BYTES:], context)
            stream = self._stream(nonce).decryptor()
            stream.authenticate_additional_data(context)
            data: bytes = stream.update(memoryview(sealed)[NONCE_BYTES:-TAG_BYTES])
            stream.finalize_with_tag(sealed[-TAG_BYTES:])
            return data
        except (InvalidTag, ValueError):  # ValueError: too short to hold a nonce
            raise Tampered(
                "an encrypted value does not open: it was changed after it was stored, or it "
                "was stored under another secret."
            ) from None

    def _stream(self, nonce: bytes) -> Any:
        from cryptography.hazmat.primitives import ciphers

        return ciphers.Cipher(ciphers.algorithms.AES(self._key), ciphers.modes.GCM(nonce))

    def digest(self, data: bytes) -> bytes:
        """Return a keyed hash for look-ups. Nobody without the secret can test a guess."""
        import hmac  # it loads OpenSSL

        return hmac.digest(self._digest_key, data, "sha256")


@lru_cache(maxsize=64)
def _derive(secret: str, salt: bytes) -> bytes:
    """Derive the keys, slowly on purpose (128 MB of scrypt), as a secret may be guessable."""
    from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

    phrase = secret.encode(errors="surrogatepass")
    return Scrypt(salt=salt, length=64, n=2**17, r=8, p=1).derive(phrase)
