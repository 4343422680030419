"""Turns the engine's log into notes. What the faults do not explain is a problem."""

import logging


class Reporter(logging.Handler):
    def __init__(self, note):
        super().__init__()
        self._note = note

    def emit(self, record):
        if record.levelno == logging.ERROR and hasattr(record, "error_type") and record.exc_info:
            kind = "logged cleanup" if "could not clean up" in record.getMessage() else "logged failure"
            self._note(kind, record.workflow_id, record.error_type)
        elif record.msg.startswith("Taking over from dead workers"):
            for worker in record.args[0].split(", "):
                self._note("buried", worker)
        elif record.levelno >= logging.ERROR:
            self._note("problem", self.format(record)[-1500:])
