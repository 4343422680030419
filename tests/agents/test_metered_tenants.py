from support.tenants import trial


async def test_no_tenants_bill_passes_its_budget_through_a_kill_a_cancel_and_provider_faults(database, spawn):
    billed, metered, estimated = await trial(database, spawn, agents=20, tenants=4, kills=1)
    assert metered < billed <= metered + estimated
