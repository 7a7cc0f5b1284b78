"""What a graph is, and how one is built. It knows no kernel, no file format and no publisher."""
