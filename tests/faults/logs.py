"""Turns the engine's log and Python's warnings into notes. What no injected fault explains is a problem."""

import logging
import sys
import warnings

EXPLAINED_BY = {
    "The database is unavailable": "storage fault",
    "The database is available again": "storage fault",
    "Stopping cancels": "lost",
    "its thread cannot be stopped": "blocked",
    "is blocking the event loop": "starved",
    "is encrypted with the key": "lacked a key",
    "answered 410 Gone": "gone",
    "cleanup have not finished": "forced deletion",
    "sent in a transaction, was dropped": "signalled too late",
    "cannot tell yet whether the transaction": "unreliable bank",
    "Could not clear the receipts": "unreliable bank",
    "at step 'deposit' raised": "unreliable bank",
    "is damaged": "damaged",
    "can be read again": "damaged",
    "Could not advance workflow": "poisoned",
    "at step 'deliver' raised": "posted",
    "%d: attempt %d at step %r raised": "began",
}
"""Words from a message, and the kind of note that must be there for it to be in order."""


class Reporter(logging.Handler):
    def __init__(self, note):
        super().__init__()
        self._note = note

    def emit(self, record):
        text = f"{record.msg} {record.getMessage()}"
        if record.levelno == logging.ERROR and hasattr(record, "error_type") and record.exc_info:
            kind = "logged cleanup" if "could not clean up" in text else "logged failure"
            self._note(kind, record.workflow_id, record.error_type)
        elif text.startswith("Taking over from dead workers"):
            for worker in record.args[0].split(", "):
                self._note("buried", worker)
        elif record.levelno >= logging.WARNING:
            cause = next((cause for words, cause in EXPLAINED_BY.items() if words in text), None)
            self._note("warned", cause, self.format(record)[-1500:])


def report_warnings(note):
    """Replaces the process's hooks, so the caller restores them if it has to."""
    warnings.simplefilter("always")
    warnings.showwarning = lambda *details: note("warned", None, warnings.formatwarning(*details[:4]))
    sys.unraisablehook = lambda failure: note("warned", None, f"{failure.exc_value!r} in {failure.object!r}")
