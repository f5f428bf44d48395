from contextlib import ExitStack

import pytest

from sandfleet.search.open_requests import OpenRequests
from sandfleet.search.status import Refusal


def test_one_user_leaves_room_for_the_others():
    watches = OpenRequests("watches", 3, for_each_user=2)
    with ExitStack() as held:
        held.enter_context(watches.one("team-a"))
        held.enter_context(watches.one("team-a"))
        with pytest.raises(Refusal, match="the most for one user"):
            held.enter_context(watches.one("team-a"))
        held.enter_context(watches.one("team-b"))
        with pytest.raises(Refusal, match="this replica of search has 3 watches"):
            held.enter_context(watches.one("team-c"))
    with watches.one("team-a"):
        assert watches.count() == 1
