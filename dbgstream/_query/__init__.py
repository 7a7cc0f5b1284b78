"""Questions about recorded events, answered once for the command line, the page and `Client`.

`naming` says which tensor and job a name means, and `occurrences` which of its events. `history`
and `health` pool statistics over steps, `neighbours` follows the graph, and `values` looks into
one value. `questions` are those that a listener answers for another process.
"""
