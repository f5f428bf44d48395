"""The console's screens, in a browser."""

from playwright.async_api import expect


async def test_overview(world, console):
    await world.full_pool(2)
    page = await console.open()
    await expect(page.get_by_role("group", name="pool")).to_contain_text("2")
