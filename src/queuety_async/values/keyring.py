"""A process's keys, and the stored form of one encrypted value.

The cipher is AES-256-GCM-SIV. Plain GCM allows 2^32 random nonces to a key, which a busy database uses up in days.
Each value is bound to its `place`, so one that is copied to another run or row does not decrypt.

Encrypted text is `$`, the key's id, two check digits, and the nonce and ciphertext in base64. Plain text is JSON, so
it never begins with `$`. The check digits tell a damaged id from that of a key which this process lacks.
"""

from __future__ import annotations

import base64
import os
import re
import zlib
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Iterable, Iterator, Sequence
from os import urandom
from typing import TYPE_CHECKING, Final

from queuety_async.errors import MissingExtra, MissingKey

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV

VARIABLE: Final = "QUEUETY_ENCRYPTION_KEYS"
MARK: Final = "$"
LABEL: Final = 11
"""The characters before the nonce."""
_NONCE = 12
_NONCES_AT_ONCE = 64
OVERHEAD: Final = _NONCE + 16
"""What encryption adds to bytes."""

_KEY = re.compile(r"[A-Za-z0-9_-]{43}=?")
_HOW_TO_MAKE_ONE = 'python -c "import secrets; print(secrets.token_urlsafe(32))"'


def _label(key_id: str) -> str:
    return f"{MARK}{key_id}{zlib.crc32(key_id.encode(errors='replace')) & 0xFF:02x}"


def _derive(key: object, what: str) -> tuple[str, AESGCMSIV]:
    """A key's id and its cipher."""
    text = key.decode("latin-1") if isinstance(key, bytes) else key
    if not isinstance(text, str) or not _KEY.fullmatch(text.strip()):
        # It is not repeated: it may be a key with a slip in it.
        raise ValueError(f"{what} is not 32 bytes in URL-safe base64. Make one with: {_HOW_TO_MAKE_ONE}")
    try:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF
    except ModuleNotFoundError as error:
        raise MissingExtra("encryption") from error
    derived = HKDF(SHA256(), 36, None, b"queuety-async").derive(base64.urlsafe_b64decode(text.strip()[:43] + "="))
    return derived[32:].hex(), AESGCMSIV(derived[:32])


def _nonces() -> Iterator[bytes]:
    """Many to a system call, which gives up the GIL."""
    while True:
        chunk = urandom(_NONCE * _NONCES_AT_ONCE)
        for start in range(0, len(chunk), _NONCE):
            yield chunk[start : start + _NONCE]


class Keyring:
    """The first key writes, and any reads. With none, it only recognises what is encrypted."""

    def __init__(self, keys: Iterable[object] = (), source: str = "encryption_keys") -> None:
        derived = [_derive(key, f"Key {number} of {source}") for number, key in enumerate(keys, 1)]
        self._ciphers = {_label(key_id): cipher for key_id, cipher in derived}
        self.ids = [key_id for key_id, _ in derived]
        self.label = _label(self.ids[0]) if derived else ""
        """What the texts that it writes begin with. Empty if it has no key."""
        self.on_missing: Callable[[MissingKey], None] = lambda error: None

    @classmethod
    def chosen(cls, keys: Sequence[str | bytes] | None) -> Keyring:
        """From the `encryption_keys` argument, or else from the environment."""
        if keys is None:
            listed = os.environ.get(VARIABLE, "").strip()
            return cls(listed.split(",") if listed else (), VARIABLE)
        if isinstance(keys, str | bytes) or not isinstance(keys, Sequence):
            raise TypeError("encryption_keys is a list, newest first, as in encryption_keys=[key].")
        if not keys:
            raise ValueError("encryption_keys is empty. Give it a key, or leave it out to store values in the clear.")
        return cls(keys)

    def require(self, key_ids: Iterable[str]) -> None:
        for key_id in key_ids:
            if key_id not in self.ids:
                has = f"has only {', '.join(self.ids)}" if self.ids else "has no key"
                error = MissingKey(
                    f"The database is encrypted with the key whose id is {key_id}, and this process {has}. Add that "
                    f"key to encryption_keys or {VARIABLE}. Keep an old key until `queuety reencrypt` has finished."
                )
                self.on_missing(error)
                raise error

    def encrypt_bytes(self, plain: bytes, place: str) -> bytes:
        nonce = urandom(_NONCE)
        return nonce + self._ciphers[self.label].encrypt(nonce, plain, place.encode())

    def encrypter(self) -> Callable[[str, str], str]:
        """Takes a text and its place. Make one for each batch, so that a fork never inherits unused nonces."""
        label, encrypt, nonces = self.label, self._ciphers[self.label].encrypt, _nonces()

        def encrypted(text: str, place: str) -> str:
            nonce = next(nonces)
            return label + b2a_base64(nonce + encrypt(nonce, text.encode(), place.encode()), newline=False).decode()

        return encrypted

    def decrypt_bytes(self, label: str, stored: bytes, place: str) -> bytes | None:
        """`None` if it is damaged."""
        if (cipher := self._ciphers.get(label)) is None:
            return None
        try:
            return cipher.decrypt(stored[:_NONCE], stored[_NONCE:], place.encode())
        except MemoryError:
            raise
        except Exception:  # InvalidTag, or a value of the wrong length or type.
            return None

    def decrypt(self, stored: str, place: str) -> str:
        """What is plain comes back as it is. So does what is damaged, and whoever decodes it then finds that out."""
        if not is_encrypted(stored):
            return stored
        label = stored[:LABEL]
        if label not in self._ciphers and label == _label(label[1:-2]):
            self.require([label[1:-2]])
        try:
            plain = self.decrypt_bytes(label, a2b_base64(stored[LABEL:]), place)
        except ValueError:
            return stored
        return stored if plain is None else plain.decode()


def is_encrypted(stored: object) -> bool:
    return type(stored) is str and stored[:1] == MARK
