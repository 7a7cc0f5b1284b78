"""What is noted of the job's layers, weights and graphs, and the hooks that note it."""
