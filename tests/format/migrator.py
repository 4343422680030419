"""A process that migrates in small pages, and ends each text with one more space each time that it rewrites it.

It prints `page` as it converts each. Given a number of pages, it hangs in the middle of the next.
"""

import asyncio
import sys
import threading

from queuety_async import Queuety
from queuety_async.store.migrations import format_1, upgrading

PAGE = 4


def spaces(text):
    return len(text) - len(text.rstrip(" "))


def marking(function):
    return lambda text, *key: (text if spaces(text) else function(text, *key)).rstrip(" ") + " " * (spaces(text) + 1)


async def main(database, pages=sys.maxsize):
    convert, left = upgrading._convert, iter(range(int(pages)))

    def counted(*arguments):
        if next(left, None) is None:
            print("hanging")
            threading.Event().wait()
        print("page")
        return convert(*arguments)

    upgrading._PAGE_ROWS, upgrading._convert = PAGE, counted
    for rewrite in format_1.MIGRATION.rewrites:
        rewrite.convert = marking(rewrite.convert)
    print("ready")
    input()
    async with Queuety(database, worker=False) as q:
        print("open", len(await q.list_workflows(limit=100)))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
