"""Running a graph: plans, runs, and the watches that offer their tensors to a publisher."""
