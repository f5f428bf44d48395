"""Sealing, placeholders, and what a header gets."""

import re

import pytest

from sandfleet.claimer.secrets.store import MAX_SECRETS, check_limits
from sandfleet.claimer.secrets.values import fill, seal_literal, seal_stored
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.network import MAX_HEADER_VALUE_CHARS, NetworkRules
from sandfleet.messages.placeholders import check_placeholders, literals_in, with_values
from sandfleet.messages.secrets import MAX_SEALED_CHARS, CreateSecretRequest
from sandfleet.resources.keys.sealing import SealingKeys, Unreadable, secret_set_name
from sandfleet.resources.sandboxes.network_rules import (
    UNREADABLE,
    Signatures,
    read_rules,
    read_signatures,
    stored_form,
)
from sandfleet.resources.schemas.secret_models import StoredSecret

OLD, NEW = f"k1:{'a' * 32}", f"k2:{'b' * 32}"
KEYS = SealingKeys(OLD)
ANN, BOB = (KEYS.unwrap(KEYS.new_owner_key(owner), owner) for owner in ("ann", "bob"))
VALUE = "sk-do-not-show"


def rules(**headers):
    return NetworkRules.model_validate({"rules": {"api.test": [{"transform": {"headers": headers}}]}})


def stored(name, value, reference=None):
    reference = reference or name
    sealed = seal_stored(ANN, value, reference, f"sec_{name}", 1)
    fields = {"id": f"sec_{name}", "name": name, "version": 1, "created_at": "", "updated_at": ""}
    return {reference: StoredSecret(sealed=sealed, reference=reference, **fields)}


SECRETS = {
    **stored("key", VALUE),
    **stored("loop", "${e2b.secrets.key}"),
    **stored("long", "x" * 8192),
    **stored("hidden", "h", "v2.abc"),
}
SECRETS["moved"] = SECRETS["key"].model_copy(update={"name": "moved", "reference": "moved"})


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("Bearer ${e2b.secrets.KEY}", f"Bearer {VALUE}"),
        ("${e2b.secrets.loop}", "${e2b.secrets.key}"),
        ("${e2b.secrets.v2.abc}:" + seal_literal(ANN, r"\1$x"), r"h:\1$x"),
        ("", ""),
    ],
    ids=["any case", "filled once", "randomized and sealed", "empty"],
)
def test_a_header_gets_its_secrets(text, value):
    check_placeholders(rules(a=text))
    filled = fill(rules(a=text), SECRETS, ANN)
    assert (filled.headers, filled.problems) == ({"api.test": {"a": value}}, [])


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("${e2b.secrets.key} ${e2b.secrets.gone}", "gone.*does not exist"),
        ("${e2b.secrets.hidden}", "randomized"),
        ("${e2b.secrets.moved}", "damaged"),
        ("${e2b.secrets.long}" * 3, "too long"),
        (seal_literal(BOB, VALUE), "not sealed for this owner"),
        ("${sandfleet.sealed." + SECRETS["key"].sealed + "}", "not sealed for this owner"),
        ("${sandfleet.sealed.a}", "not sealed for this owner"),
    ],
    ids=["missing", "randomized", "moved", "long", "foreign", "stored", "cut"],
)
def test_g14_a_header_that_cannot_be_filled_is_left_out_whole(text, problem):
    filled = fill(rules(a=text, b="${e2b.secrets.v2.abc}"), SECRETS, ANN)
    assert filled.headers == {"api.test": {"b": "h"}}
    [reported] = filled.problems
    assert re.search(problem, reported) and VALUE not in reported


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f"Bearer {VALUE}", "no placeholder"),
        (VALUE + "${e2b.secrets.key", "malformed"),
        ("${ E2B.secrets.key }", "malformed"),
        ("${e2b.secrets.key}${e2b.secret.key}", "malformed"),
        ("${e2b.identity.tokens.aws}", "identity token"),
    ],
)
def test_a_value_that_would_leak_or_be_sent_broken_is_refused_unquoted(text, problem):
    with pytest.raises(SandfleetError, match=f"header a for api.test has .*{problem}") as refusal:
        check_placeholders(rules(a=text))
    assert VALUE not in str(refusal.value)


def test_the_longest_literal_fits_a_header_when_sealed_and_the_callers_rules_stay():
    given = rules(a="x" * MAX_SEALED_CHARS, b="${e2b.secrets.key}")
    [literal] = literals_in(given)
    sealed = with_values(given, {literal: seal_literal(ANN, literal)})
    assert max(len(value) for *_, value in sealed.headers()) <= MAX_HEADER_VALUE_CHARS
    assert (literals_in(sealed), literals_in(given)) == ([], [literal])
    assert fill(sealed, SECRETS, ANN).headers == {"api.test": {"a": literal, "b": VALUE}}


@pytest.mark.parametrize("typed", [f"{VALUE}\n", f"\ufeff {VALUE}\r\n", f"\u00a0{VALUE}\t"])
def test_a_pasted_value_loses_the_space_around_it(typed):
    request = CreateSecretRequest.check({"name": "Key", "value": typed})
    assert (request.name, request.value) == ("key", VALUE)
    assert VALUE not in repr(request)


@pytest.mark.parametrize(
    "fields",
    [
        *({"value": bad} for bad in (" \n", f"{VALUE}\r\nX: y", f"{VALUE}\0", f"{VALUE}é", VALUE * 1000)),
        {"value": [VALUE]},
        *({"name": bad} for bad in (f"{VALUE}=", "", "sec_a", "V2.a", "a" * 129)),
        *({"metadata": bad} for bad in ({"": "a"}, {"a": "é" * 513}, {"a": "\ud800"})),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_bad_secret_is_refused_by_its_field_and_unquoted(fields):
    with pytest.raises(SandfleetError, match=f"invalid: {next(iter(fields))}") as refusal:
        CreateSecretRequest.check({"name": "key", "value": VALUE} | fields)
    assert VALUE not in str(refusal.value)


def test_an_owner_has_a_limit_on_the_number_and_size_of_secrets():
    most = dict.fromkeys(map(str, range(MAX_SECRETS)), *stored("a", "x" * 200).values())
    check_limits("ann", most)
    for too_many in (most | SECRETS, dict.fromkeys(map(str, range(50)), SECRETS["long"])):
        with pytest.raises(SandfleetError, match="quota_exceeded"):
            check_limits("ann", too_many)


def test_an_owners_key_survives_a_rotation_and_opens_for_no_other_owner():
    wrapped = KEYS.new_owner_key("ann")
    rewrapped = SealingKeys(f"{NEW},{OLD}").rewrap(wrapped, "ann")
    assert SealingKeys(NEW).unwrap(rewrapped, "ann").sign("a") == KEYS.unwrap(wrapped, "ann").sign("a")
    for keys, owner in ((KEYS, "bob"), (SealingKeys(NEW), "ann"), (SealingKeys(f"k1:{'c' * 32}"), "ann")):
        with pytest.raises(Unreadable):
            keys.unwrap(wrapped, owner)
    assert len({secret_set_name(owner) for owner in ("a-b", "A-b", "a_b")}) == 3


def test_stored_rules_keep_their_signatures_and_anything_else_allows_nothing():
    text = stored_form(given := rules(a="${e2b.secrets.key}"), Signatures("x", "y"))
    assert (read_rules(text), read_signatures(text)) == (given, ("x", "y"))
    for spoilt in ("", "[]", "null", '"a"', '{"signatures": 1}', '{"signatures": [1, 2, 3]}', '{"a": 1}'):
        assert (read_rules(spoilt), read_signatures(spoilt)) == (UNREADABLE, ("", ""))
