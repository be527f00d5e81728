"""Encrypts a value that holds a secret under that very secret, so that it can be stored."""

from collections.abc import Callable, Sequence

from flownb.db.cipher import Cipher
from flownb.values import secrets
from flownb.values.pickling import Packed

Lock = tuple[str, str]  # a secret's name, and a digest by which the right one is known


class Vault:
    def __init__(self, salt: bytes) -> None:
        self._salt = salt
        self._ciphers: dict[str, tuple[Cipher, str]] = {}

    def _cipher(self, secret: str) -> tuple[Cipher, str]:
        if secret not in self._ciphers:
            cipher = Cipher(secret, self._salt)
            self._ciphers[secret] = cipher, cipher.digest(b"lock").hex()
        return self._ciphers[secret]

    def lock(self, value: Packed) -> tuple[Packed, list[Lock]]:
        locks = []
        for secret, name in secrets.held_by(value).items():
            cipher, proof = self._cipher(secret)
            value = _each_part(cipher.seal, value)
            locks.append((name, proof))
        return value, locks

    def key_to(self, lock: Sequence[str]) -> Cipher | None:
        # Those of the right name first, as each try is slow.
        known = sorted(secrets.secrets().items(), key=lambda pair: pair[1] != lock[0])
        ciphers = (self._cipher(secret) for secret, _ in known)
        return next((cipher for cipher, proof in ciphers if proof == lock[1]), None)

    def unlock(self, value: Packed, locks: Sequence[Lock]) -> Packed | None:
        for lock in reversed(locks):
            if (cipher := self.key_to(lock)) is None:
                return None
            value = _each_part(cipher.open, value)
        return value


def _each_part(change: Callable[[bytes, bytes], bytes], value: Packed) -> Packed:
    buffers = [memoryview(bytearray(change(bytes(part), b"value"))) for part in value.buffers]
    return Packed(change(value.data, b"value"), buffers)
