"""Joining DATA frames must not change what a connection says."""

from itertools import groupby, pairwise

from hyperframe.frame import DataFrame, Frame, PingFrame, RstStreamFrame
from hypothesis import given, settings
from hypothesis import strategies as st

from dbgstream._wire.grpc.frames import Joiner

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
streams = st.sampled_from([1, 1, 1, 3])
bodies = st.builds(lambda part, times: part * times, st.binary(), st.sampled_from([1, 1, 900]))
plain = st.builds(DataFrame, streams, bodies)
flagged = st.builds(DataFrame, streams, bodies, flags=st.sampled_from([["END_STREAM"], ["PADDED"]]))
others = st.builds(RstStreamFrame, streams) | st.just(PingFrame(0))


def parse(data):
    view = memoryview(data)
    while view:
        frame, size = Frame.parse_frame_header(view[:9])
        frame.parse_body(view[9 : 9 + size])
        view = view[9 + size :]
        yield frame


def meaning(frames):
    def kind(frame):
        return frame.stream_id if type(frame) is DataFrame and not frame.flags else None

    return [
        (stream, b"".join(frame.data if stream else frame.serialize() for frame in run))
        for stream, run in groupby(frames, kind)
    ]


@settings(max_examples=300)
@given(st.lists(st.lists(plain) | st.lists(flagged | others)), st.booleans(), st.data())
def test_any_reads_say_the_same_once_joined(runs, server, data):
    frames = [frame for run in runs for frame in run]
    preface = PREFACE * server
    sent = preface + b"".join(frame.serialize() for frame in frames)
    cuts = sorted([0, *data.draw(st.lists(st.integers(0, len(sent)))), len(sent)])
    joiner = Joiner(server=server)
    heard = b"".join(joiner.join(memoryview(sent[start:end])) for start, end in pairwise(cuts))
    assert heard.startswith(preface)
    assert meaning(parse(heard[len(preface) :])) == meaning(frames)


def test_small_frames_become_few_that_any_peer_accepts():
    sent = DataFrame(1, bytes(400)).serialize() * 1000
    sizes = [len(frame.data) for frame in parse(Joiner(server=False).join(memoryview(sent)))]
    assert sizes == [16_000] * 25


def test_reads_of_one_byte_pass_unchanged():
    sent = PREFACE + DataFrame(1, b"ab").serialize() * 3
    joiner = Joiner(server=True)
    assert b"".join(joiner.join(memoryview(bytes([byte]))) for byte in sent) == sent
