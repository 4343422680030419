"""What a model's tokens cost, in millionths of a dollar."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, Protocol

from genai_prices import Usage, calc_price
from genai_prices.types import ModelInfo, ModelPrice, TieredPrices
from pydantic import ConfigDict, Field, TypeAdapter

from queuety_async import NonRetryable, usd

PriceList = Mapping[str, Mapping[str, float | Decimal]]

_USUAL_RATES = frozenset(("input_mtok", "cache_write_mtok", "output_mtok", "output_reasoning_mtok"))
_PLAIN_COUNTS = ("input_tokens", "cache_read_tokens", "output_tokens", "output_reasoning_tokens")
_OTHER_RATES = ("cache_write_mtok", "cache_write_1h_mtok", "web_searches_kcount", "storage_searches_kcount")
"""None of the plain counts pays these."""
_PLAIN_RATES = frozenset(("input_mtok", "cache_read_mtok", "output_mtok", *_OTHER_RATES))
_VARIANTS = ("service_tier", "speed", "inference_geo")
_PRICE_LIST = TypeAdapter(
    dict[str, dict[str, Annotated[Decimal, Field(ge=0)]]], config=ConfigDict(defer_build=True, title="prices")
)


class Tariff(Protocol):
    def units(self, usage: Any) -> int:
        """What a reported usage costs."""

    def most(self, input_tokens: int, output_tokens: int) -> int:
        """What these can cost, whichever kinds of token they turn out to be."""


def variant(fields: Mapping[str, Any]) -> dict[str, str]:
    """The fields of a request or a response that choose among a model's prices."""
    return {name: value for name in _VARIANTS if isinstance(value := fields.get(name), str)}


def _plain_cost(rates: Mapping[str, Any], counts: Mapping[str, Any]) -> int | None:
    """Of text at flat rates. genai-prices handles every case, but is the slowest part of metering."""
    if not (
        all(name in _PLAIN_COUNTS for name, count in counts.items() if count)
        and all(name in _PLAIN_RATES and type(rate) is Decimal for name, rate in rates.items() if rate is not None)
    ):
        return None
    given, cached, output, reasoning = (counts.get(name) or 0 for name in _PLAIN_COUNTS)
    if not (0 <= cached <= given and 0 <= reasoning <= output):
        return None
    fresh, cheap = rates.get("input_mtok") or 0, rates.get("cache_read_mtok")
    cost = (given - cached) * fresh + cached * (fresh if cheap is None else cheap)
    return math.ceil(cost + output * (rates.get("output_mtok") or 0))


@dataclass(slots=True)
class Dollars:
    price: ModelPrice
    unusual: bool
    """The request may use the dearer kinds of token: audio, images, or a cache that lasts an hour."""
    most_fees: int = 0

    def allow_for(self, model: str, uses: Mapping[str, int]) -> None:
        """Add the fees for so many uses of the provider's tools to the most that the request can cost."""
        for name, count in uses.items():
            if vars(self.price).get(f"{name}_kcount") is None:
                raise NonRetryable(
                    f"The {name} of model {model!r} have no known price, and the run has a spending cap. Add "
                    f"'{name}_kcount', the dollars for a thousand, to {_example(model)}."
                )
            self.most_fees += self.units(Usage(**{name: count}))

    def units(self, usage: Any) -> int:
        if type(usage) is Usage and (units := _plain_cost(vars(self.price), vars(usage))) is not None:
            return units
        try:
            return math.ceil(self.price.calc_price(usage)["total_price"] * int(usd(1)))
        except ValueError as error:
            raise NonRetryable(f"The provider reported {usage!r}, which cannot be priced: {error}") from error

    def most(self, input_tokens: int, output_tokens: int) -> int:
        dearest = {False: Decimal(0), True: Decimal(0)}
        for name, rate in vars(self.price).items():
            if rate is not None and (name in _USUAL_RATES or (self.unusual and name.endswith("_mtok"))):
                if isinstance(rate, TieredPrices):
                    rate = max([rate.base, *(tier.price for tier in rate.tiers if input_tokens >= tier.start)])
                dearest[name.startswith("output")] = max(dearest[name.startswith("output")], rate)
        return math.ceil(input_tokens * dearest[False] + output_tokens * dearest[True]) + self.most_fees


@functools.lru_cache(maxsize=1024)
def _listed(model: str, url: str | None, provider: str) -> ModelInfo | None:
    """An address that is not known is taken for a proxy, which bills what the model's maker does."""
    ways: list[dict[str, Any]] = [{"provider_api_url": url}, {"provider_id": provider}, {}]
    for way in ways if url else ways[1:]:
        with contextlib.suppress(LookupError):
            return calc_price(Usage(), model, **way).model
    return None


class Prices:
    """Those of genai-prices, under the user's own."""

    def __init__(self, own: PriceList | None) -> None:
        self._own = {}
        for model, rates in _PRICE_LIST.validate_python({} if own is None else own).items():
            self._own[model] = price = ModelPrice(**rates)
            try:
                if "input_mtok" not in rates or any(not name.endswith(("_mtok", "_kcount")) for name in rates):
                    raise ValueError(f"it has {sorted(rates)}")
                price.calc_price(Usage())
            except ValueError as error:
                raise ValueError(f"Invalid price of {model!r}: {error}. Write {_example(model)}.") from None

    def tariff(
        self, model: str, url: str | None, provider: str, fields: Mapping[str, Any], *, unusual: bool, capped: bool
    ) -> Dollars:
        """With no cap, a model that has no price is free."""
        price = self._own.get(model)
        if price is None and (listed := _listed(model, url, provider)):
            price = listed.get_prices(datetime.now(UTC), variant(fields))
        if price is None and capped:
            raise NonRetryable(
                f"Model {model!r} has no known price, and the run has a spending cap. Upgrade genai-prices, or give "
                f"its dollars for a million tokens: {_example(model)}."
            )
        return Dollars(price or ModelPrice(), unusual)


def _example(model: str) -> str:
    return f"prices={{{model!r}: {{'input_mtok': 2.5, 'output_mtok': 10}}}}"
