from tests.decode.conftest import lm  # noqa: F401
