"""Properties of the parsers that we wrote: what is written is read back, and nothing else crashes them."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandfleet.agent.http.connect import Stream
from sandfleet.agent.http.errors import Failure
from sandfleet.envd.frames import frame
from sandfleet.inventory.query import Operator
from sandfleet.messages.durations import parse_duration
from sandfleet.messages.labels import Selector
from sandfleet.search.selectors import parse_fields, parse_labels
from sandfleet.search.status import BadRequest

GAP = st.text(" \t", max_size=2)
KEYS = st.sampled_from(["a", "in", "notin", "b.c", "example.com/d-e"])
VALUES = st.sampled_from(["", "x", "in", "y_1.z"])
LABELS = st.dictionaries(KEYS, VALUES)
NEARLY_SELECTORS = st.lists(
    st.sampled_from([*"a=!(), .[]'\"\\<>/1\n\x00é", " in ", " notin "]), max_size=12
).map("".join)
UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}


@st.composite
def terms(draw):
    """Its text, spaced anyhow, and what it means."""
    key, value, values = draw(KEYS), draw(VALUES), draw(st.lists(VALUES, min_size=1, max_size=3))
    listed = ["(", *" , ".join(values).split(" "), ")"]
    words, meaning = draw(
        st.sampled_from(
            [
                ([key], lambda labels: key in labels),
                (["!", key], lambda labels: key not in labels),
                ([key, "=", value], lambda labels: labels.get(key) == value),
                ([key, "==", value], lambda labels: labels.get(key) == value),
                ([key, "!=", value], lambda labels: labels.get(key) != value),
                ([key, " in", *listed], lambda labels: labels.get(key) in values),
                ([key, " notin", *listed], lambda labels: labels.get(key) not in values),
            ]
        )
    )
    return "".join(draw(GAP) + word for word in words) + draw(GAP), meaning


@given(st.lists(terms(), max_size=3), LABELS)
def test_both_label_selectors_mean_what_kubectl_means(drawn, labels):
    text, wanted = ",".join(text for text, _ in drawn), all(meaning(labels) for _, meaning in drawn)

    def holds(key, operator, values):
        is_there = (
            key in labels if operator in (Operator.EXISTS, Operator.ABSENT) else labels.get(key) in values
        )
        return is_there == (operator in (Operator.EXISTS, Operator.IN))

    selector = Selector.parse(text)
    assert selector.matches(labels) == wanted
    assert Selector.parse(str(selector)) == selector
    assert all(holds(*test) for test in parse_labels(text)) == wanted


@given(NEARLY_SELECTORS | st.text())
def test_any_text_is_a_selector_or_a_printable_error(text):
    for parse, refusal in (
        (Selector.parse, ValueError),
        (parse_labels, BadRequest),
        (parse_fields, BadRequest),
    ):
        try:
            parse(text)
        except refusal as error:
            assert str(error).isprintable() and len(str(error)) < 1000


@given(
    st.lists(st.tuples(st.integers(0, 10**6), st.sampled_from(list(UNITS)), GAP), min_size=1), st.booleans()
)
def test_a_duration_is_the_sum_of_its_parts(parts, shouts):
    text = "".join(f"{gap}{count}{gap}{unit}" for count, unit, gap in parts) + "\r\n"
    wanted = sum(count * UNITS[unit] for count, unit, _ in parts)
    assert parse_duration(text.upper() if shouts else text) == pytest.approx(wanted)


@given(st.text("0123456789.,-+ edhmsµ٣", max_size=8))
def test_only_counts_and_units_make_a_duration(text):
    with contextlib.suppress(ValueError):
        assert 0 <= parse_duration(text) < float("inf")
        assert not set(text) & set(",-+e٣")


async def read_by_the_agent(pieces):
    content = asyncio.StreamReader()

    async def arrive():
        for piece in pieces:
            content.feed_data(piece)
            await asyncio.sleep(0)
        content.feed_eof()

    arriving = asyncio.create_task(arrive())
    try:
        return [
            fields.text("a")
            async for fields in Stream(SimpleNamespace(content=content, headers={}), None).messages()
        ]
    finally:
        await arriving


@given(st.lists(st.text(st.characters(codec="utf-8", min_codepoint=1)), max_size=5), st.integers(1, 20))
def test_frames_are_read_back_however_the_stream_is_cut(texts, size):
    stream = b"".join(frame({"a": text}) for text in texts)
    pieces = [stream[start : start + size] for start in range(0, len(stream), size)]
    assert asyncio.run(read_by_the_agent(pieces)) == texts


@given(st.data())
def test_a_damaged_frame_is_read_or_refused_and_a_short_one_is_refused(data):
    whole = frame({"a": "some text"})
    place = data.draw(st.integers(1, len(whole) - 1))
    with pytest.raises(Failure, match="ends inside a frame"):
        asyncio.run(read_by_the_agent([whole[:place]]))
    with contextlib.suppress(Failure):
        damaged = whole[: place - 1] + data.draw(st.binary(min_size=1, max_size=1)) + whole[place:]
        assert len(asyncio.run(read_by_the_agent([damaged]))) == 1
