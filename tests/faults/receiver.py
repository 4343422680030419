"""The subscriber of webhooks. It stands in for the HTTP transport, so nothing reaches a socket."""

import asyncio
import base64
import hmac

import httpx

URL = "https://receiver.test/"


class Receiver:
    def __init__(self, random, note):
        self._random, self._note = random, note
        self.secrets = {}
        """By the path of the URL, the secret that it checks."""

    async def answer(self, request):
        path, headers = request.url.path[1:], request.headers
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + request.content
        signature = hmac.digest(base64.b64decode(self.secrets[path].removeprefix("whsec_")), signed, "sha256")
        if f"v1,{base64.b64encode(signature).decode()}" not in headers["webhook-signature"].split():
            self._note("warned", None, f"The message {headers['webhook-id']} is not signed with the secret.")
        self._note("posted")
        await asyncio.sleep(self._random.choice((0, 0.05)))
        if path == "gone":
            self._note("gone")
            return httpx.Response(410)
        if self._random.random() < 0.2:
            return httpx.Response(503, headers=self._random.choice(({}, {"retry-after": "1"})))
        self._note("received", headers["webhook-id"])
        return httpx.Response(204)
