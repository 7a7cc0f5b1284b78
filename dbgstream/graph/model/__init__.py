"""What a graph is, and how one is built. It knows no kernel, reader or publisher."""
