"""The URL to which an E2B SDK uploads, with no key."""

from dataclasses import replace

import pytest
from yarl import URL

from sandfleet.e2b_api.errors import ApiError
from sandfleet.e2b_api.templates.upload_links import VALID_SECONDS, UploadLink, api_url

FILES, KEY_HASH, NOW = "f" * 64, "a" * 64, 1000.0


def test_a_link_serves_one_key_and_one_hash_until_it_expires():
    url = URL(UploadLink.issue(FILES, KEY_HASH, NOW).url(URL("https://example.com/e2b/")))
    link = UploadLink.read(FILES, url.query)

    assert url.path == f"/e2b/uploads/{FILES}" and KEY_HASH not in str(url)
    link.check(KEY_HASH, NOW + VALID_SECONDS)
    with pytest.raises(ApiError, match="has expired"):
        link.check(KEY_HASH, NOW + VALID_SECONDS + 1)
    for changed, key_hash in [
        (link, KEY_HASH[:-1] + "b"),
        (replace(link, files_hash="e" * 64), KEY_HASH),
        (replace(link, expires="9999999999"), KEY_HASH),
        (replace(link, expires="\udcff"), KEY_HASH),
        (replace(link, proof=""), KEY_HASH),
        (replace(link, proof="é"), KEY_HASH),
    ]:
        with pytest.raises(ApiError, match="not an upload URL"):
            changed.check(key_hash, NOW)


@pytest.mark.parametrize(
    ("headers", "host", "expected"),
    [
        ({}, "[::1]:3000", "http://[::1]:3000"),
        ({"X-Forwarded-Proto": "https"}, "api.example.com", "https://api.example.com"),
        (
            {"X-Forwarded-Proto": "https, http", "X-Forwarded-Host": "a.example:8, b"},
            "c",
            "https://a.example:8",
        ),
    ],
)
def test_a_link_leads_back_the_way_that_its_request_came(headers, host, expected):
    assert str(api_url(headers, "http", host)) == expected
