def enable_x64():
    from dbgstream.jax import _compat

    return _compat.enable_x64()
