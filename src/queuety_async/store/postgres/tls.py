"""The options of a URL that protect its connection. Each is honoured or refused, where the driver would drop some."""

from __future__ import annotations

import os
import ssl
from collections.abc import Mapping
from typing import Any

_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_FILES = ("sslrootcert", "sslcrl", "sslcert", "sslkey")
_VERSIONS = ("ssl_min_protocol_version", "ssl_max_protocol_version")
_DRIVERS_OWN = ("sslmode", "sslpassword", "sslnegotiation", *_FILES, *_VERSIONS)

_DEMANDS: Mapping[str, Mapping[str, str | None]] = {
    "ssl": {
        **{mode: mode for mode in _MODES},
        **dict.fromkeys(("true", "1", "on", "yes"), "verify-full"),
        **dict.fromkeys(("false", "0", "off", "no"), "disable"),
        "no-verify": "require",
    },
    # The driver has no channel binding. What that is for, proof that nobody is in between, a verified name gives.
    "channel_binding": {"require": "verify-full", "prefer": None, "disable": None},
    "sslaccept": {"strict": "verify-full", "accept_invalid_certs": None},
    "requiressl": {"1": "require", "0": None},
    "gssencmode": {"prefer": None, "disable": None},
    "sslcertmode": {"allow": None},
    "sslcompression": {"0": None},
    "sslsni": {"1": None},
    "require_auth": {},
    "requirepeer": {},
    "sslcrldir": {},
}
"""Options that the driver lacks: the values that can be honoured, and the least `sslmode` that each needs."""


def _variable(name: str) -> str:
    return os.environ.get("PG" + name.replace("_", "").upper(), "")


def settle(options: dict[str, str]) -> str | None:
    """Rewrite the options as the driver's own. Returns the one that made `sslmode` stricter, if any did."""
    needs: dict[str, str] = {}
    for name, values in _DEMANDS.items():
        if value := (options.pop(name, "") or _variable(name)).lower():
            if value not in values:
                fix = f"Give it one of {', '.join(values)}, or remove it" if values else "Remove it"
                raise ValueError(
                    f"The PostgreSQL option {name} cannot be honoured as it is set, in the URL or a PG* variable. "
                    f"{fix}; sslmode=verify-full encrypts the connection and proves who the server is."
                )
            if need := values[value]:
                needs[f"{name}={value}"] = need
    for name in options:
        if name.lower().startswith("ssl") and name not in _DRIVERS_OWN:
            raise ValueError(f"The PostgreSQL URL's option {name} is unknown. TLS takes {', '.join(_DRIVERS_OWN)}.")
    needs |= {name: "require" for name in (*_FILES, *_VERSIONS) if name in options}
    if "sslcrl" in options:
        needs["sslcrl"] = "verify-ca"
    if (options.get("sslrootcert") or _variable("sslrootcert")) == "system":
        needs["sslrootcert=system"] = "verify-full"
    mode = (options.get("sslmode") or _variable("sslmode")).replace("_", "-")
    if not needs or mode not in ("", *_MODES):  # The driver refuses an unknown mode.
        return None
    cause = max(needs, key=lambda name: _MODES.index(needs[name]))
    if mode and _MODES.index(mode) >= _MODES.index(needs[cause]):
        return None
    if "disable" in (mode, *needs.values()) and needs[cause] != "disable":
        raise ValueError(f"The PostgreSQL option {cause} needs TLS, which another option disables. Remove one of them.")
    options["sslmode"] = needs[cause]
    return cause


def locate(options: dict[str, str]) -> dict[str, Any]:
    """Find the files that settled options rely on. Returns further arguments for the driver."""
    roots = options.get("sslrootcert") or _variable("sslrootcert")
    for name in _FILES:
        if options.get(name, "system") != "system" and not os.access(options[name], os.R_OK):
            raise ValueError(f"{name} names {options[name]!r}, which cannot be read")
    if not roots and (options.get("sslmode") or _variable("sslmode")) == "verify-full":
        roots = "" if os.path.exists(os.path.expanduser("~/.postgresql/root.crt")) else "system"
    if roots != "system":
        return {}
    if bundle := ssl.get_default_verify_paths().cafile:
        options["sslrootcert"] = bundle
        return {}
    # The system keeps its authorities elsewhere, as Windows does. The driver finds them, but then reads no option.
    for name in ("sslcrl", "sslcert", *_VERSIONS):
        if options.get(name) or _variable(name):
            raise ValueError(f"on this system, {name} needs sslrootcert to name a file")
    return {"ssl": True}
