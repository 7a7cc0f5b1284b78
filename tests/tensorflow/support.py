"""TensorFlow, imported only on use."""

from tests.torch.support import Later

tf, keras = Later("tensorflow"), Later("keras")
adapter, tracer = Later("dbgstream.tensorflow"), Later("dbgstream.tensorflow._replay.tracer")
