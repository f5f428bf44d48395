"""Finding things on the console's pages, by their roles and names as a screen reader does."""

import asyncio


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def rows_of(page, table):
    """Without the heading. Only those that are in the page."""
    return page.get_by_role("table", name=table).get_by_role("rowgroup").get_by_role("row")


async def confirm(page, answer):
    await button(page.get_by_role("dialog"), answer).click()
    await page.get_by_role("dialog").wait_for(state="hidden")


async def downloaded(page, link):
    """The name and the content of the file that a click brings."""
    async with page.expect_download() as waiting:
        await link.click()
    download = await waiting.value
    return download.suggested_filename, await asyncio.to_thread((await download.path()).read_bytes)
