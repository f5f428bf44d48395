"""The generated pages of docs/reference."""

import pytest
from pydantic import Field

from sandfleet.cli.codegen import reference


def test_the_pages_hold_flags_settings_and_fields_and_nothing_of_this_machine():
    pages = reference.generate()
    assert "* `--keep DURATION`: " in pages["commands.md"]
    assert (
        "| `--instance` | `SANDFLEET_INSTANCE` | The host's name and a random suffix |"
        in pages["settings.md"]
    )
    assert "| `claimDefaults.wait` | boolean |" in pages["resources.md"]


def test_no_page_has_an_empty_table():
    assert [name for name, page in reference.generate().items() if "--- |\n\n" in page + "\n"] == []


def test_a_setting_or_field_without_a_description_stops_the_generator():
    with pytest.raises(SystemExit, match="workers has no description"):
        reference._setting_row("workers", Field(default=1))
    with pytest.raises(SystemExit, match="size has no description"):
        list(reference._field_rows({"properties": {"size": {"type": "integer"}}}))
