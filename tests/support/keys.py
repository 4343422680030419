"""Encryption keys for tests."""

import base64

OLD, NEW, OTHER = (base64.urlsafe_b64encode(bytes([n]) * 32).decode() for n in (251, 252, 253))
