"""The service that TensorFlow calls. An error here fails its run, so few things are errors."""
