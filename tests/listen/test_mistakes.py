"""Mistakes that people make with the Python API each get told what to do."""

import pytest

import dbgstream
from dbgstream import Client, Listener, Publisher
from dbgstream._wire.addresses import stored_token
from dbgstream.graph import Graph
from tests.support import take


async def test_a_publisher_that_was_never_entered_says_so_once(caplog):
    pub = Publisher([])
    assert [await pub.tap("x", number) for number in range(3)] == [0, 1, 2]
    assert caplog.text.count("use it in `async with`") == 1


async def test_a_feed_that_is_not_entered(control):
    for feed in (control.subscribe(), control.breakpoints("x")):
        with pytest.raises(dbgstream.InvalidArgument, match="async with"):
            await feed
        with pytest.raises(dbgstream.InvalidArgument, match="async with"):
            aiter(feed)
    assert (await control.status()).rules == ()


async def test_a_client_with_no_token_is_not_told_that_it_gave_a_wrong_one(listener):
    for create in (False, True):
        stored_token(create)
        with pytest.raises(dbgstream.Unauthorized, match="the listener needs its token"):
            await Client(listener.url).__aenter__()


async def test_blocking_the_listeners_own_loop(listener):
    with dbgstream.connect_sync(listener.url, connect_timeout=0.05) as dbg:
        with pytest.raises(dbgstream.ConnectTimeout, match="blocked the event loop"):
            dbg.ready()


def test_a_listeners_arguments():
    with pytest.raises(dbgstream.Closed, match="no URL until"):
        _ = Listener(0).url
    with pytest.raises(dbgstream.InvalidArgument, match="number of bytes"):
        Listener(0, history=True)


async def test_a_dict_of_tensors():
    async with Publisher([]) as pub:
        with pytest.raises(dbgstream.Unsupported, match="tap each of its values"):
            await pub.publish("x", {"a": 1})


async def test_a_feed_that_is_entered_twice(control):
    async with (feed := control.subscribe()):
        pass
    with pytest.raises(dbgstream.Closed, match=r"call subscribe\(\) again"):
        await feed.__aenter__()


@pytest.mark.parametrize(("path", "cause"), [("", "is empty"), (["runs"], "not a list")])
def test_what_is_no_path(path, cause):
    for use in (dbgstream.Recording, Graph.load, lambda path: Listener(0, record=path)):
        with pytest.raises(dbgstream.InvalidArgument, match=cause):
            use(path)


async def test_one_rule_needs_no_list():
    async with Listener(0, rules=dbgstream.Rule("x")) as listener:
        assert [rule.pattern for rule in (await listener.status()).rules] == ["x"]


async def test_a_value_whose_conversion_fails():
    class Stubborn:
        def __array__(self, dtype=None, copy=None):
            raise RuntimeError("it requires grad")

    async with Publisher([]) as pub:
        with pytest.raises(dbgstream.Unsupported, match="it requires grad"):
            await pub.publish("x", [Stubborn()])


@pytest.mark.parametrize("label", [{"op": "a:b"}, {"op": "1:b"}, {"slot": 2**30}])
async def test_a_key_that_tfdbg_cannot_carry_costs_no_other_tensor(listener, events, label):
    async with Publisher(listener.url, protocol="tfdbg") as pub:
        await pub.publish("before", 1)
        with pytest.raises(dbgstream.Unsupported, match="tfdbg cannot carry"):
            await pub.publish("x", 2, **label)
        await pub.publish("after", 3)
    assert [event.name for event in await take(events, 2)] == ["before", "after"]
