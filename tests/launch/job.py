"""Taps a number for each line that it reads, as told by that line: `1.5`, `nan`, or `loop`."""

import time

import dbgstream

with dbgstream.connect_sync(connect_timeout=60) as dbg:
    dbg.ready()
    dbg.tap("x", 1.0)
    dbg.publish("start", 0.0)
    dbg.flush(60)
    print("ready", flush=True)
    while (line := input()) != "end":
        while line == "loop":
            if dbg.tap("x", 1.0) != 1.0:
                print("edited", flush=True)
                break
            dbg.step()
            time.sleep(0.02)
        else:
            dbg.publish("loss", float(line))
            dbg.flush(60)
            dbg.step()
            print("sent", flush=True)
