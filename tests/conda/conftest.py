from tests.launch.conftest import in_empty_directory, serve, spawn, torchrun  # noqa: F401
