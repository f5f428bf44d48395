from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from sandfleet.kube import Key
from sandfleet.runtime.caching.store import Store

KEY = Key("hub", "default", "a")


@dataclass(frozen=True)
class Item:
    version: int
    uid: str = "first"
    key: Key = KEY


def test_a_write_survives_older_news_and_a_swap_and_yields_to_its_echo():
    store = Store()
    store.overlay(Item(5), now=0)
    store.put(Item(4))
    store.swap("hub", {KEY: Item(3)}, [])
    assert store.get(KEY) == Item(5)
    store.put(Item(5))
    store.swap("hub", {}, [])
    assert store.get(KEY) is None


def test_a_reply_that_arrives_after_the_tombstone_revives_nothing():
    store = Store()
    store.delete(KEY, "first", 9)
    store.overlay(Item(5), now=0)
    assert store.get(KEY) is None


def test_a_write_outlasts_its_predecessors_tombstone_and_a_delete_hides_no_successor():
    store = Store()
    store.overlay(Item(7, "second"), now=0)
    store.delete(KEY, "first", 6)
    assert store.get(KEY) == Item(7, "second")
    store.overlay(Item(7, "second"), now=0, deleted=True)
    store.put(Item(8, "second"))
    assert store.get(KEY) is None
    store.put(Item(10, "third"))
    assert store.get(KEY) == Item(10, "third")


def test_a_later_list_covers_a_write_that_it_never_saw():
    store = Store()
    store.overlay(Item(5), now=10)
    store.drop_overlay("hub", before=10)
    store.drop_overlay("member-1", before=11)
    assert store.get(KEY) == Item(5)
    store.drop_overlay("hub", before=11)
    assert store.get(KEY) is None


def test_listeners_see_a_swap_whole_with_what_vanished_and_other_clusters_stay():
    store, seen = Store(), []
    other, elsewhere = (
        Item(2, "other", KEY._replace(name="b")),
        Item(3, "far", KEY._replace(cluster="member-1")),
    )
    store.put(Item(1))
    store.put(elsewhere)
    store.on_change(lambda old, new: seen.append((old, new, set(store.values()))))
    store.swap("hub", {other.key: other}, [])
    assert seen == [(Item(1), None, {other, elsewhere}), (None, other, {other, elsewhere})]


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.randoms())
def test_however_replies_and_the_stream_interleave_the_store_ends_at_the_truth(deletes, random):
    history, uid = [], 0
    for version, is_delete in enumerate(deletes, 1):
        exists = bool(history) and not history[-1][1]
        uid += not exists
        history.append((Item(version, f"uid-{uid}"), is_delete and exists))
    store = Store()
    by_uid = store.index(lambda item: item.uid)
    stream, replies = list(history), random.sample(history, random.randint(0, len(history)))
    while stream or replies:
        if stream and (not replies or random.random() < 0.5):
            item, deleted = stream.pop(0)
            store.delete(KEY, item.uid, item.version) if deleted else store.put(item)
        else:
            item, deleted = replies.pop()
            store.overlay(item, now=0, deleted=deleted)
    last, deleted = history[-1]
    assert store.values() == by_uid[last.uid] == ([] if deleted else [last])
