"""What `run` and `attach` put into a job, and who the launch is."""
