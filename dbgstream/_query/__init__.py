"""Questions about recorded events, answered once for the command line, the page and `Client`."""
