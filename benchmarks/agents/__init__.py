"""Many agents at once. Each streams a model's answer, calls two tools, waits for an approval and streams another.

A system's module has `agents(database, count, witness)`, an async context manager that gives an object with
`start(number)`, `approve(run)` and `result(run)`.
"""
